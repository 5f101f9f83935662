//! `average_checkpoints` on small generated files.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs;
use std::os::unix::fs::symlink;
use std::process::Output;
use std::time::{Duration, Instant};

use fanfold::{F8E4M3, bf16, f16};
use safetensors::{Dtype, SafeTensors};
use tempfile::TempDir;

use crate::example;

#[derive(Clone, Debug, PartialEq)]
struct Tensor {
    name: String,
    dtype: Dtype,
    shape: Vec<usize>,
    bytes: Vec<u8>,
}

fn tensor<T: bytemuck::Pod>(name: &str, dtype: Dtype, shape: &[usize], values: &[T]) -> Tensor {
    Tensor { name: name.into(), dtype, shape: shape.into(), bytes: bytemuck::cast_slice(values).into() }
}

fn weights() -> Tensor {
    tensor("w", Dtype::F32, &[2, 3], &[1.5f32; 6])
}

/// A folder of checkpoints.
struct Folder(TempDir);

impl Folder {
    /// Holds the checkpoints `a`, `b` and `c`, and an `out` from an earlier run.
    fn new() -> Self {
        let folder = Self(TempDir::new().unwrap());
        for name in ["a", "b", "c", "out"] {
            folder.write(name, &[weights()]);
        }
        folder
    }

    /// Lays the tensors out in the order given and with no padding, as some writers do.
    fn write(&self, file: &str, tensors: &[Tensor]) {
        let mut header = format!(r#"{{"__metadata__":{{"from":"{file}"}}"#);
        let mut data: Vec<u8> = Vec::new();
        for Tensor { name, dtype, shape, bytes } in tensors {
            let offsets = [data.len(), data.len() + bytes.len()];
            header +=
                &format!(r#","{name}":{{"dtype":"{dtype}","shape":{shape:?},"data_offsets":{offsets:?}}}"#);
            data.extend(bytes);
        }
        header += "}";
        let bytes = [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data].concat();
        fs::write(self.0.path().join(file), bytes).unwrap();
    }

    fn run(&self, arguments: &str) -> Output {
        example("average_checkpoints").args(arguments.split(' ')).current_dir(&self.0).output().unwrap()
    }

    fn contents(&self) -> BTreeMap<OsString, Option<Vec<u8>>> {
        let entries = fs::read_dir(&self.0).unwrap().map(Result::unwrap);
        entries.map(|entry| (entry.file_name(), fs::read(entry.path()).ok())).collect()
    }

    #[track_caller]
    fn assert_writes(&self, arguments: &str, expected: &[Tensor]) {
        let mut before = self.contents();
        let run = self.run(&format!("{arguments} -o out"));
        assert!(run.status.success() && run.stderr.is_empty(), "{run:?}");
        let mut after = self.contents();
        let [_, bytes] =
            [&mut before, &mut after].map(|files| files.remove(&OsString::from("out")).flatten());
        assert!(before == after, "another file changed");

        let bytes = bytes.unwrap();
        let (_, header) = SafeTensors::read_metadata(&bytes).unwrap();
        assert_eq!(header.metadata().as_ref().unwrap()["from"], "a");
        let written = SafeTensors::deserialize(&bytes).unwrap();
        assert_eq!(written.len(), expected.len());
        for wanted in expected {
            let found = written.tensor(&wanted.name).unwrap();
            assert!(
                tensor(&wanted.name, found.dtype(), found.shape(), found.data()) == *wanted,
                "{}",
                wanted.name
            );
        }
    }

    /// Asserts that all three ranks give `message`, and that no file changes.
    #[track_caller]
    fn assert_refuses(&self, arguments: &str, message: &str) {
        /// The launcher ends a rank that has not spoken this long after the first has failed.
        const GRACE: Duration = Duration::from_secs(2);
        let (before, started) = (self.contents(), Instant::now());
        let run = self.run(arguments);
        let least = if started.elapsed() < GRACE { 3 } else { 1 };
        let lines = Vec::from_iter(str::from_utf8(&run.stderr).unwrap().lines());
        let gives =
            |rank: &usize| lines.iter().any(|line| line.starts_with(&format!("[{rank}] error: {message}")));
        let ranks = (0..3).filter(gives).count();
        assert!(run.status.code() == Some(1) && ranks >= least && lines.len() == ranks + 1, "{run:?}");
        assert_eq!(self.contents(), before);
    }
}

#[test]
fn floats_are_averaged_and_the_rest_kept() {
    // Every tensor is a function of `at`, which gives a rank's values or the mean of all three.
    type OfRank<'a> = &'a dyn Fn(f32) -> f32;
    let model = |at: &dyn Fn(OfRank) -> f32| {
        let large: Vec<_> = (0..100_000).map(|i| at(&|rank| (i as f32 + rank * 0.37).sin())).collect();
        vec![
            tensor("mask", Dtype::BOOL, &[3], &[1u8, 0, 1]),
            tensor("large", Dtype::F32, &[100, 1000], &large),
            tensor("scalar", Dtype::F64, &[], &[f64::from(at(&|rank| rank * 3.0))]),
            tensor("half", Dtype::F16, &[1], &[f16::from_f32(at(&|rank| 60_000.0 + rank * 32.0))]),
            tensor("brain", Dtype::BF16, &[1], &[bf16::from_f32(at(&|rank| rank * rank))]),
            tensor("tiny", Dtype::F8_E4M3, &[1], &[F8E4M3::from_f32(at(&|rank| 256.0 + rank * 64.0))]),
            tensor("complex", Dtype::C64, &[1], &[at(&|rank| rank), at(&|rank| -rank * rank)]),
            tensor("empty", Dtype::F32, &[0, 4], &[0f32; 0]),
            tensor("ids", Dtype::I64, &[2], &[i64::MAX, -7]),
            tensor("bytes", Dtype::U8, &[1], &[200u8]),
        ]
    };
    let folder = Folder::new();
    for (rank, file) in ["a", "b", "c"].into_iter().enumerate() {
        let mut tensors = model(&|value| value(rank as f32));
        tensors.rotate_left(rank * 3);
        folder.write(file, &tensors);
    }
    folder.assert_writes("a b c", &model(&|value| ((value(0.0) + value(1.0)) + value(2.0)) / 3.0));
}

#[test]
fn one_checkpoint_is_its_own_average() {
    let folder = Folder::new();
    fs::remove_file(folder.0.path().join("out")).unwrap();
    folder.assert_writes("a", &[weights()]);
}

#[test]
fn integers_that_differ_need_consent() {
    let folder = Folder::new();
    let with_steps = |steps: i64| [weights(), tensor("steps", Dtype::I64, &[], &[steps])];
    for (file, steps) in [("a", 100), ("b", 100), ("c", 300)] {
        folder.write(file, &with_steps(steps));
    }
    folder.assert_refuses("a b c -o out", r#"rank 2: tensor "steps" differs from the first checkpoint's"#);
    folder.assert_writes("a b c --keep-first", &with_steps(100));
}

#[test]
fn different_models_are_refused() {
    let folder = Folder::new();
    for (tensors, message) in [
        (
            vec![Tensor { shape: vec![3, 2], ..weights() }],
            r#""w" is F32 [3, 2] in b, but F32 [2, 3] in the first"#,
        ),
        (
            vec![Tensor { dtype: Dtype::I32, ..weights() }],
            r#""w" is I32 [2, 3] in b, but F32 [2, 3] in the first"#,
        ),
        (
            vec![Tensor { name: "x".into(), ..weights() }],
            r#""w" is absent in b, but F32 [2, 3] in the first"#,
        ),
        (
            vec![weights(), Tensor { name: "x".into(), ..weights() }],
            r#""x" is F32 [2, 3] in b, but absent in"#,
        ),
    ] {
        folder.write("b", &tensors);
        folder.assert_refuses("a b c -o out", &format!("rank 1: tensor {message}"));
    }
}

#[test]
fn unreadable_checkpoints_are_refused() {
    let folder = Folder::new();
    folder.assert_refuses("absent b c -o out", "rank 0: cannot load absent: No such file");
    folder.assert_refuses("a . c -o out", "rank 1: cannot load .: it is not a regular file");
    let path = folder.0.path().join("c");
    let whole = fs::read(&path).unwrap();
    let in_data = r#"tensor "w" is cut short: the file is truncated"#;
    for (len, problem) in [(0, "it is truncated"), (20, "it is truncated"), (whole.len() - 1, in_data)] {
        fs::write(&path, &whole[..len]).unwrap();
        folder.assert_refuses("a b c -o out", &format!("rank 2: cannot load c: {problem}"));
    }
}

#[test]
fn an_output_that_would_lose_data_or_fail_is_refused() {
    let folder = Folder::new();
    symlink("c", folder.0.path().join("link")).unwrap();
    folder.assert_refuses("a b c -o ./b", "rank 0: cannot write ./b: it is the input b");
    folder.assert_refuses("a b c -o link", "rank 0: cannot write link: it is the input c");
    folder.assert_refuses("a b link -o c", "rank 0: cannot write c: it is the input link");
    folder.assert_refuses("a b c -o .", "rank 0: cannot write .: it is not a regular file");
    folder.assert_refuses("a b c -o new/", "rank 0: cannot write new/: it names a folder");
    folder.assert_refuses("a b c -o absent/out", "rank 0: cannot write absent/out: No such file");
}

#[test]
fn a_launchers_world_must_fit_the_files() {
    let folder = Folder::new();
    let mut command = example("average_checkpoints");
    let run = command
        .args(["a", "b", "-o", "out"])
        .current_dir(&folder.0)
        .env("FANFOLD_WORLD_SIZE", "1")
        .output()
        .unwrap();
    assert_eq!(run.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&run.stderr).contains("give one for each rank"), "{run:?}");
}
