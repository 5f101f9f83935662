//! Files that are truncated, inconsistent, or something else altogether.

use std::fs;

use fanfold::storage::{Checkpoint, Tensor};
use fanfold_tests::files::evict;

use crate::model::{at_step, save_of};
use crate::{assert_fails, folder};

fn file_of(header: &str, data_len: usize) -> Vec<u8> {
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &vec![0; data_len]].concat()
}

fn pair(second: &str) -> String {
    format!(r#"{{"a":{{"dtype":"U8","shape":[4],"data_offsets":[0,4]}},"b":{{{second}}}}}"#)
}

const SOUND: &str = r#""dtype":"F32","shape":[2],"data_offsets":[4,12]"#;

#[test]
fn an_inconsistent_header_names_the_tensor() {
    let folder = folder();
    let path = folder.path().join("bad.safetensors");
    for (sound, wrong, words) in [
        ("[2]", "[3]", "takes 12 bytes"),
        ("[4,12]", "[12,4]", "is given the bytes 12..4"),
        ("[4,12]", "[2,10]", "starts at byte 2"),
        ("[4,12]", "[5,13]", "starts at byte 5"),
        ("[2]", "[4294967296,4294967296]", "too large to address"),
        ("[2]", "[-2]", "described wrongly"),
        ("F32", "F33", "F33"),
        (r#""shape":[2],"#, "", "shape"),
    ] {
        fs::write(&path, file_of(&pair(&SOUND.replace(sound, wrong)), 12)).unwrap();
        assert_fails(Checkpoint::open(&path).wait(), &["bad.safetensors", "tensor \"b\"", words]);
    }
}

#[test]
fn no_truncation_passes_and_no_flipped_bit_panics() {
    let (folder, whole) = (folder(), file_of(&pair(SOUND), 12));
    let path = folder.path().join("cut.safetensors");
    for len in 0..whole.len() {
        fs::write(&path, &whole[..len]).unwrap();
        let tensor = [(8, "\"b\""), (12, "\"a\"")].into_iter().find(|(lost, _)| whole.len() - len <= *lost);
        assert_fails(
            Checkpoint::open(&path).wait(),
            &["cut.safetensors", "truncated", tensor.unwrap_or_default().1],
        );

        let mut flipped = whole.clone();
        flipped[len] ^= 1 << (len % 8);
        fs::write(&path, flipped).unwrap();
        match Checkpoint::open(&path).wait() {
            Ok(checkpoint) => assert_eq!(checkpoint.tensors().map(|it| it.len_bytes()).sum::<usize>(), 12),
            failed => assert_fails(failed, &["cut.safetensors"]),
        }
    }
}

#[test]
fn a_file_that_is_truncated_once_open_names_the_tensor() {
    for len in [100, 50_000, 1_500_000] {
        let (folder, model) = (folder(), at_step(1, len));
        save_of(&model).write(&folder).wait().unwrap();
        let checkpoint = Checkpoint::open(&folder).wait().unwrap();
        let file = fs::File::options().write(true).open(checkpoint.path()).unwrap();
        file.set_len(file.metadata().unwrap().len() - 1).unwrap();
        evict(checkpoint.path());
        let (mut load, mut values) = (checkpoint.batch(), vec![0u16; 3 * len]);
        model.iter().zip(values.chunks_mut(len)).for_each(|(it, values)| load.tensor(&it.name, values));
        assert_fails(load.read().wait(), &["model.safetensors", "\"w2\"", "ends too soon"]);
    }
}

#[test]
fn other_files_are_told_apart() {
    let folder = folder();
    assert_fails(Checkpoint::open(&folder).wait(), &["holds neither model.safetensors nor"]);
    let path = folder.path().join("x.safetensors");
    for (bytes, words) in [
        (b"version https://git-lfs.github.com/spec/v1\n".to_vec(), "git lfs pull"),
        (b"PK\x03\x04\0\0\x08\x08\0\0".to_vec(), "torch.save"),
        (file_of("[]", 0), "not a safetensors file"),
        (file_of(&pair(SOUND), 13), "1 bytes after its last tensor"),
        (file_of(r#"{"__metadata__":{"step":1}}"#, 0), "metadata is not all text"),
        (file_of(&format!(r#"{{"a":{}"#, "[".repeat(100_000)), 0), "recursion limit"),
    ] {
        fs::write(&path, bytes).unwrap();
        assert_fails(Checkpoint::open(&path).wait(), &["x.safetensors", words]);
    }
    fs::write(folder.path().join("y.safetensors"), "").unwrap();
    assert_fails(Checkpoint::open(&folder).wait(), &["several checkpoints", "y.safetensors"]);
}

#[test]
fn a_header_or_index_over_the_limit_is_not_read() {
    let folder = folder();
    for name in ["big.safetensors", "big.json"] {
        let path = folder.path().join(name);
        fs::write(&path, (1u64 << 39).to_le_bytes()).unwrap();
        fs::File::options().write(true).open(&path).unwrap().set_len(1 << 40).unwrap();
        assert_fails(Checkpoint::open(&path).wait(), &[name, "over the limit of 100000000"]);
    }
}

#[test]
fn an_index_is_checked_against_its_files() {
    let folder = folder();
    fs::write(folder.path().join("one"), file_of(&pair(SOUND), 12)).unwrap();
    let open = |map: &str| {
        let index = format!("\u{feff}{{\r\n\"weight_map\": {{{map}}}}}\r\n");
        fs::write(folder.path().join("model.safetensors.index.json"), index).unwrap();
        Checkpoint::open(&folder).wait()
    };
    assert_eq!(open(r#""a":"one","b":"./one""#).unwrap().tensors().len(), 2);
    assert_fails(open(r#""a":"one","c":"one""#), &["/one", "\"c\" is not there", "index.json"]);
    assert_fails(open(r#""a":"one","b":"two""#), &["/two", "\"b\"", "No such file"]);
    assert_fails(open(r#""a":"../one""#), &["\"a\"", "outside the index's folder"]);
    assert_fails(open(r#""a":1"#), &["index.json", "not a safetensors index"]);
}

#[test]
fn a_tensor_that_is_deserialised_is_checked_too() {
    let read = |shape: [u64; 2]| {
        serde_json::from_str::<Tensor>(&format!(r#"{{"name":"a","dtype":"F32","shape":{shape:?}}}"#))
    };
    assert_eq!(read([2, 3]).unwrap().len_bytes(), 24);
    let error = read([1 << 40; 2]).unwrap_err().to_string();
    assert!(error.contains("tensor \"a\"") && error.contains("too large to address"), "{error}");
}
