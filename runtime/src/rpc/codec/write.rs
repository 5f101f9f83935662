//! Encoding.

use serde::{Serialize, ser};

use super::{Problem, Result, Tag};

pub fn encode(value: &(impl Serialize + ?Sized)) -> Result<Vec<u8>> {
    let mut writer = Writer(Vec::with_capacity(64));
    value.serialize(&mut writer).map(|()| writer.0)
}

struct Writer(Vec<u8>);

impl Writer {
    #[inline]
    fn put(&mut self, tag: Tag, contents: &[u8]) -> Result {
        self.0.push(tag as u8);
        self.0.extend_from_slice(contents);
        Ok(())
    }

    fn put_run(&mut self, tag: Tag, bytes: &[u8]) -> Result {
        self.put(tag, &(bytes.len() as u64).to_le_bytes()).map(|()| self.0.extend_from_slice(bytes))
    }

    fn open(&mut self, tag: Tag) -> Result<&mut Self> {
        self.put(tag, &[]).map(|()| self)
    }

    fn open_variant(&mut self, name: &str) -> Result<&mut Self> {
        self.open(Tag::Map)?.put_run(Tag::Text, name.as_bytes()).map(|()| self)
    }
}

macro_rules! numbers {
    ($($method:ident $type:ident $tag:ident,)*) => {$(
        #[inline]
        fn $method(self, value: $type) -> Result {
            self.put(Tag::$tag, &value.to_le_bytes())
        }
    )*};
}

impl ser::Serializer for &mut Writer {
    type Ok = ();
    type Error = Problem;
    type SerializeSeq = Self;
    type SerializeTuple = Self;
    type SerializeTupleStruct = Self;
    type SerializeTupleVariant = Self;
    type SerializeMap = Self;
    type SerializeStruct = Self;
    type SerializeStructVariant = Self;

    numbers! {
        serialize_u8 u8 U8, serialize_u16 u16 U16, serialize_u32 u32 U32, serialize_u64 u64 U64,
        serialize_i8 i8 I8, serialize_i16 i16 I16, serialize_i32 i32 I32, serialize_i64 i64 I64,
        serialize_u128 u128 U128, serialize_i128 i128 I128, serialize_f32 f32 F32, serialize_f64 f64 F64,
    }

    fn serialize_bool(self, value: bool) -> Result {
        self.put(if value { Tag::True } else { Tag::False }, &[])
    }

    fn serialize_char(self, value: char) -> Result {
        self.serialize_str(value.encode_utf8(&mut [0; 4]))
    }

    fn serialize_str(self, value: &str) -> Result {
        self.put_run(Tag::Text, value.as_bytes())
    }

    fn serialize_bytes(self, value: &[u8]) -> Result {
        self.put_run(Tag::Bytes, value)
    }

    fn serialize_none(self) -> Result {
        self.put(Tag::None, &[])
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Result {
        value.serialize(self.open(Tag::Some)?)
    }

    fn serialize_unit(self) -> Result {
        self.put(Tag::Unit, &[])
    }

    fn serialize_unit_struct(self, _: &str) -> Result {
        self.serialize_unit()
    }

    fn serialize_unit_variant(self, _: &str, _: u32, name: &str) -> Result {
        self.serialize_str(name)
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, _: &str, value: &T) -> Result {
        value.serialize(self)
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        _: &str,
        _: u32,
        name: &str,
        value: &T,
    ) -> Result {
        value.serialize(self.open_variant(name)?)?;
        self.put(Tag::End, &[])
    }

    fn serialize_seq(self, _: Option<usize>) -> Result<Self> {
        self.open(Tag::Seq)
    }

    fn serialize_tuple(self, _: usize) -> Result<Self> {
        self.open(Tag::Seq)
    }

    fn serialize_tuple_struct(self, _: &str, _: usize) -> Result<Self> {
        self.open(Tag::Seq)
    }

    fn serialize_tuple_variant(self, _: &str, _: u32, name: &str, _: usize) -> Result<Self> {
        self.open_variant(name)?.open(Tag::Seq)
    }

    fn serialize_map(self, _: Option<usize>) -> Result<Self> {
        self.open(Tag::Map)
    }

    fn serialize_struct(self, _: &str, _: usize) -> Result<Self> {
        self.open(Tag::Map)
    }

    fn serialize_struct_variant(self, _: &str, _: u32, name: &str, _: usize) -> Result<Self> {
        self.open_variant(name)?.open(Tag::Map)
    }

    fn is_human_readable(&self) -> bool {
        false
    }
}

/// Each trait, its methods with the field's name if they take one, and how many values its end closes.
macro_rules! compounds {
    ($($trait:ident: $($method:ident($($name:ident)?))+ $ends:literal,)*) => {$(
        impl ser::$trait for &mut Writer {
            type Ok = ();
            type Error = Problem;

            $(fn $method<T: Serialize + ?Sized>(&mut self, $($name: &'static str,)? value: &T) -> Result {
                $(self.put_run(Tag::Text, $name.as_bytes())?;)?
                value.serialize(&mut **self)
            })+

            fn end(self) -> Result {
                self.0.extend([Tag::End as u8; $ends]);
                Ok(())
            }
        }
    )*};
}

compounds! {
    SerializeSeq: serialize_element() 1,
    SerializeTuple: serialize_element() 1,
    SerializeTupleStruct: serialize_field() 1,
    SerializeTupleVariant: serialize_field() 2,
    SerializeMap: serialize_key() serialize_value() 1,
    SerializeStruct: serialize_field(name) 1,
    SerializeStructVariant: serialize_field(name) 2,
}
