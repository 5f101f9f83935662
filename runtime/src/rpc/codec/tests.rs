use std::collections::BTreeMap;
use std::net::SocketAddr;

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use super::{Tag, decode, encode};

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Marker;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Metres(f64);

#[derive(Debug, PartialEq, Serialize, Deserialize)]
enum Shape {
    Unit,
    Newtype(Option<Marker>),
    Tuple(u8, u16, u32, u64, u128, i8, i16, i32, i64, i128),
    Struct { patch: Option<Option<char>>, length: Metres, by_pair: BTreeMap<(bool, bool), f32> },
    Address(SocketAddr),
    Tagged(Tagged),
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind")]
enum Tagged {
    Flat {
        done: Option<()>,
        #[serde(flatten)]
        rest: BTreeMap<String, Shape>,
    },
}

fn shapes() -> Vec<Shape> {
    let patch = |patch| Shape::Struct { patch, length: Metres(0.1), by_pair: [((true, false), 0.3)].into() };
    let rest = [("a".into(), Shape::Unit), ("é".repeat(99), patch(Some(None)))].into();
    vec![
        Shape::Unit,
        Shape::Newtype(None),
        Shape::Newtype(Some(Marker)),
        Shape::Tuple(1, 2, 3, u64::MAX, u128::MAX, -1, -2, -3, i64::MIN, i128::MIN),
        patch(None),
        patch(Some(None)),
        patch(Some(Some('é'))),
        Shape::Address("[::1]:80".parse().unwrap()),
        Shape::Tagged(Tagged::Flat { done: Some(()), rest }),
    ]
}

#[test]
fn every_kind_of_value_comes_back_the_same() {
    assert_eq!(decode::<Vec<Shape>>(&encode(&shapes()).unwrap()).unwrap(), shapes());
}

#[test]
fn a_type_may_grow_but_a_wrong_one_is_refused() {
    #[derive(Serialize)]
    struct Sent(u8);
    #[derive(Serialize)]
    struct Old {
        count: Sent,
        dropped: Vec<Shape>,
    }
    #[derive(Debug, PartialEq, Deserialize)]
    struct New {
        added: Option<String>,
        count: Option<u64>,
    }
    let old = encode(&Old { count: Sent(7), dropped: shapes() }).unwrap();
    assert_eq!(decode::<New>(&old).unwrap(), New { added: None, count: Some(7) });
    assert!(decode::<u8>(&encode(&256).unwrap()).is_err());
    assert!(decode::<(u8, u8)>(&encode(&(1, 2, 3)).unwrap()).is_err());
    assert!(decode::<Shape>(&encode(&1.5).unwrap()).is_err());
}

#[test]
fn garbled_bytes_cause_no_panic() {
    let (bytes, mut random) = (encode(&shapes()).unwrap(), fastrand::Rng::with_seed(1));
    for position in 0..bytes.len() {
        assert!(decode::<Vec<Shape>>(&bytes[..position]).is_err());
        let mut garbled = bytes.clone();
        garbled[position] = random.u8(..32);
        _ = decode::<Vec<Shape>>(&garbled);
    }
    for tag in [Tag::Some, Tag::Seq, Tag::Map] {
        assert!(decode::<IgnoredAny>(&[tag as u8; 100_000]).unwrap_err().to_string().contains("nested"));
    }
}
