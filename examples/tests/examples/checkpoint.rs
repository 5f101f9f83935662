//! `checkpoint`, with no arguments.

use crate::{example, printed};

#[test]
fn four_ranks_save_and_three_check_every_value() {
    let folder = tempfile::tempdir().unwrap();
    let lines = printed(example("checkpoint").current_dir(&folder));
    assert_eq!(lines.iter().filter(|line| line.ends_with("of 4 saved its shards")).count(), 4, "{lines:?}");

    let count = |line: &String| line.split_once("of 3 checked ")?.1.split(' ').next()?.parse::<usize>().ok();
    let counts: Vec<_> = lines.iter().filter_map(count).collect();
    assert_eq!((counts.len(), counts.iter().sum()), (3, (1001 + 2 * 1024 + 3) * 256), "{lines:?}");
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}
