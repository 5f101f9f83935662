//! The example `kv_transfer`.

use std::process::Command;

use crate::{example, printed, sorted};

fn hands_over(command: &mut Command, place: &str) {
    let lines = printed(command);
    let [prefill, doomed, killed, back, decoder, reused @ .., last] = &lines[..] else {
        panic!("{lines:#?}")
    };
    let cache = format!("with its cache in {place}");
    assert!([prefill, doomed, decoder].iter().all(|line| line.contains(&cache)), "{lines:#?}");
    assert!(killed.starts_with("the decoder was killed after 4 of 8 pages: "), "{killed}");
    assert!(
        back.starts_with("pages [7, 6, 5, 4, 3, 2, 1, 0] came back: ") && back.contains("gone"),
        "{back}"
    );
    let counts = sorted(reused.iter().map(|line| line.split(']').next().unwrap().split(',').count()));
    assert_eq!(counts, [1, 3, 3, 5, 6, 8], "{lines:#?}");
    assert_eq!(*last, "6 requests gave the tokens and logits that one process gives");
}

#[test]
fn a_dead_decoders_pages_are_used_again() {
    for transport in ["shm", "tcp"] {
        let settings = [("CUDA_VISIBLE_DEVICES", ""), ("FANFOLD_TRANSPORTS", transport)];
        hands_over(example("kv_transfer").envs(settings), "host memory");
    }
}

#[test]
fn pages_go_from_gpu_to_gpu() {
    hands_over(example("kv_transfer").env("LD_LIBRARY_PATH", fanfold_tests::driver::folder()), "GPU");
}
