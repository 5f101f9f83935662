//! The example `elastic_training`.

use crate::{example, printed};

#[test]
fn training_loses_a_rank_takes_in_another_and_converges() {
    let lines = printed(&mut example("elastic_training"));
    let starts = [
        "step 0, 4 ranks: loss",
        "step 50, 3 ranks: going on without [0], after: rank 0 is gone",
        "step 50, 3 ranks: loss",
        "step 100, 4 ranks: loss",
        "step 600, 4 ranks: loss",
    ];
    assert_eq!(lines.len(), starts.len(), "{lines:#?}");
    // The crash may overtake the end of the step before it.
    let says = |(line, start): (&String, &str)| line.replace("step 49,", "step 50,").starts_with(start);
    assert!(lines.iter().zip(starts).all(says), "{lines:#?}");
    let loss = |line: &str| line.split("loss ").nth(1).unwrap()[..5].parse::<f32>().unwrap();
    assert!(loss(&lines[4]) < loss(&lines[3]) && loss(&lines[4]) < loss(&lines[0]) / 4.0, "{lines:#?}");
}
