//! Decoding.

use serde::de::value::{BorrowedStrDeserializer, MapAccessDeserializer};
use serde::de::{self, DeserializeSeed, Visitor};
use serde::{Deserialize, forward_to_deserialize_any};

use super::{Problem, Result, TAGS, Tag};

/// Keeps the recursion well inside a thread's stack.
const DEEPEST: usize = 256;

pub fn decode<'de, T: Deserialize<'de>>(bytes: &'de [u8]) -> Result<T> {
    T::deserialize(&mut Reader { unread: bytes, depth: 0 })
}

struct Reader<'de> {
    unread: &'de [u8],
    depth: usize,
}

#[cold]
fn malformed() -> Problem {
    Problem("it is malformed".into())
}

impl<'de> Reader<'de> {
    #[inline]
    fn take<const LEN: usize>(&mut self) -> Result<[u8; LEN]> {
        let (taken, rest) = self.unread.split_first_chunk().ok_or_else(malformed)?;
        self.unread = rest;
        Ok(*taken)
    }

    fn take_run(&mut self) -> Result<&'de [u8]> {
        let len = u64::from_le_bytes(self.take()?);
        self.unread.split_off(..len as usize).ok_or_else(malformed)
    }

    fn take_text(&mut self) -> Result<&'de str> {
        str::from_utf8(self.take_run()?).map_err(|_| malformed())
    }

    #[inline]
    fn is_at(&self, tag: Tag) -> bool {
        self.unread.first() == Some(&(tag as u8))
    }

    fn skip(&mut self, tag: Tag) -> bool {
        self.is_at(tag) && self.unread.split_off_first().is_some()
    }

    fn nested<T>(&mut self, read: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        if self.depth == DEEPEST {
            return Err(Problem(format!("it is nested more than {DEEPEST} deep").into()));
        }
        self.depth += 1;
        let value = read(self);
        self.depth -= 1;
        value
    }

    fn until_end<T>(&mut self, read: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let value = self.nested(read)?;
        if self.skip(Tag::End) { Ok(value) } else { Err(Problem("it has too many elements".into())) }
    }
}

impl<'de> de::Deserializer<'de> for &mut Reader<'de> {
    type Error = Problem;

    #[inline]
    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        let [tag] = self.take()?;
        match TAGS.get(usize::from(tag)).ok_or_else(malformed)? {
            Tag::Unit => visitor.visit_unit(),
            Tag::None => visitor.visit_none(),
            Tag::Some => self.nested(|reader| visitor.visit_some(reader)),
            Tag::False => visitor.visit_bool(false),
            Tag::True => visitor.visit_bool(true),
            Tag::U8 => visitor.visit_u8(u8::from_le_bytes(self.take()?)),
            Tag::U16 => visitor.visit_u16(u16::from_le_bytes(self.take()?)),
            Tag::U32 => visitor.visit_u32(u32::from_le_bytes(self.take()?)),
            Tag::U64 => visitor.visit_u64(u64::from_le_bytes(self.take()?)),
            Tag::U128 => visitor.visit_u128(u128::from_le_bytes(self.take()?)),
            Tag::I8 => visitor.visit_i8(i8::from_le_bytes(self.take()?)),
            Tag::I16 => visitor.visit_i16(i16::from_le_bytes(self.take()?)),
            Tag::I32 => visitor.visit_i32(i32::from_le_bytes(self.take()?)),
            Tag::I64 => visitor.visit_i64(i64::from_le_bytes(self.take()?)),
            Tag::I128 => visitor.visit_i128(i128::from_le_bytes(self.take()?)),
            Tag::F32 => visitor.visit_f32(f32::from_le_bytes(self.take()?)),
            Tag::F64 => visitor.visit_f64(f64::from_le_bytes(self.take()?)),
            Tag::Text => visitor.visit_borrowed_str(self.take_text()?),
            Tag::Bytes => visitor.visit_borrowed_bytes(self.take_run()?),
            Tag::Seq => self.until_end(|reader| visitor.visit_seq(reader)),
            Tag::Map => self.until_end(|reader| visitor.visit_map(reader)),
            Tag::End => Err(malformed()),
        }
    }

    /// A field may become optional at the receiver first.
    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        if self.skip(Tag::None) {
            return visitor.visit_none();
        }
        self.skip(Tag::Some);
        self.nested(|reader| visitor.visit_some(reader))
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: &str, visitor: V) -> Result<V::Value> {
        self.nested(|reader| visitor.visit_newtype_struct(reader))
    }

    fn deserialize_enum<V: Visitor<'de>>(self, _: &str, _: &[&str], visitor: V) -> Result<V::Value> {
        if self.skip(Tag::Text) {
            visitor.visit_enum(BorrowedStrDeserializer::new(self.take_text()?))
        } else if self.skip(Tag::Map) {
            self.until_end(|reader| visitor.visit_enum(MapAccessDeserializer::new(reader)))
        } else {
            self.deserialize_any(visitor)
        }
    }

    fn is_human_readable(&self) -> bool {
        false
    }

    forward_to_deserialize_any! {
        bool u8 u16 u32 u64 u128 i8 i16 i32 i64 i128 f32 f64 char str string bytes byte_buf
        unit unit_struct seq tuple tuple_struct map struct identifier ignored_any
    }
}

impl<'de> de::SeqAccess<'de> for Reader<'de> {
    type Error = Problem;

    #[inline]
    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        if self.is_at(Tag::End) { Ok(None) } else { seed.deserialize(self).map(Some) }
    }
}

impl<'de> de::MapAccess<'de> for Reader<'de> {
    type Error = Problem;

    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        de::SeqAccess::next_element_seed(self, seed)
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value> {
        seed.deserialize(self)
    }
}
