//! A save replaces the checkpoint whole or not at all, and touches nothing else.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use fanfold::storage::{Checkpoint, Save, Shard};
use fanfold_tests::polling::{Fate, Polled};
use fanfold_tests::processes::{Process, wait_until};
use rustix::process::{Resource, Rlimit, setrlimit};

use crate::model::{FORMS, Weights, assert_holds, at_step, save_of, save_step, whole_step};
use crate::{MIB, alone, as_child, assert_fails, child, folder, names_in};

#[test]
fn a_killed_save_leaves_a_whole_checkpoint_no_older_than_the_last_that_resolved() {
    if let Some(path) = as_child() {
        for step in whole_step(&path) + 1..10_000 {
            save_step(&path, step, 20_000).unwrap();
            println!("saved {step}.");
        }
        return;
    }
    let mut random = fastrand::Rng::with_seed(1);
    for (name, files) in FORMS {
        let folder = folder();
        let path = folder.path().join(name);
        save_step(&path, 0, 20_000).unwrap();
        for _ in 0..10 {
            let saver = Process::start(&mut child(&path));
            wait_until("a save has resolved", || saver.output().contains("saved"));
            whole_step(&path);
            std::thread::sleep(Duration::from_micros(random.u64(..10_000)));
            let output = saver.output();
            drop(saver);
            let resolved =
                output.lines().rev().find_map(|line| line.split_once("saved ")?.1.strip_suffix('.'));
            assert!(whole_step(&path) >= resolved.map_or(0, |step| step.parse().unwrap()));
        }
        save_step(&path, 0, 1).unwrap();
        assert_eq!(names_in(folder.path()).len(), files, "{:?}", names_in(folder.path()));
    }
}

#[test]
fn a_dropped_save_leaves_a_whole_checkpoint_and_clears_up() {
    let (folder, model) = (folder(), at_step(1, 20_000));
    let path = folder.path().join("m.safetensors.index.json");
    for polls in 1..12 {
        save_step(&path, 0, 20_000).unwrap();
        let mut save = save_of(&model);
        save.metadata("step", "1");
        save.file_bytes(1);
        let mut save = Polled::new(save.write(&path));
        for _ in 0..polls {
            std::thread::sleep(Duration::from_millis(2));
            save.poll();
        }
        save.abandon(Fate::Dropped);
        whole_step(&path);
    }
    wait_until("only the checkpoint is left", || names_in(folder.path()).len() == 4);
}

#[test]
fn a_limit_on_file_size_is_an_error_and_loses_nothing() {
    alone(|folder| {
        setrlimit(Resource::Fsize, Rlimit { current: Some(MIB as u64), maximum: Some(MIB as u64) }).unwrap();
        for (name, _) in FORMS {
            let path = folder.join(name);
            save_step(&path, 1, 100).unwrap();
            let before = names_in(folder);
            assert_fails(save_step(&path, 2, MIB), &[name, "File too large"]);
            assert_eq!((whole_step(&path), names_in(folder)), (1, before));
        }
    });
}

#[test]
fn files_that_it_did_not_write_are_kept() {
    let (folder, model) = (folder(), at_step(1, 10));
    let foreign = [
        "config.json",
        "model-00001-of-00001.safetensors",
        "model-0123456789abcdef-00001-of-00002.safetensors",
        "model.safetensors.lock",
        ".model.safetensors.lock",
        "model.safetensors.tmp",
    ];
    foreign.iter().for_each(|name| fs::write(folder.path().join(name), name).unwrap());
    let index = folder.path().join("model.safetensors.index.json");
    fs::write(&index, format!(r#"{{"weight_map":{{"a":"{}","b":"config.json"}}}}"#, foreign[1])).unwrap();
    for _ in 0..2 {
        save_of(&model).write(&folder).wait().unwrap();
        assert_holds(&Checkpoint::open(&index).wait().unwrap(), &model);
        assert_eq!(names_in(folder.path()).len(), foreign.len() + 2);
    }
    foreign.iter().for_each(|name| assert_eq!(fs::read_to_string(folder.path().join(name)).unwrap(), *name));
}

#[test]
fn an_index_that_was_copied_or_moved_keeps_its_files() {
    let folder = folder();
    let [path, copy, moved] =
        ["m.safetensors.index.json", "best.json", "aside"].map(|name| folder.path().join(name));
    save_step(&path, 1, 10).unwrap();
    fs::copy(&path, &copy).unwrap();
    save_step(&path, 2, 10).unwrap();
    fs::rename(&path, &moved).unwrap();
    save_step(&path, 3, 10).unwrap();
    fs::rename(&moved, &path).unwrap();
    assert_eq!([whole_step(&copy), whole_step(&path)], [1, 2]);
}

#[test]
fn an_index_that_cannot_be_read_for_now_keeps_its_files() {
    let folder = folder();
    let [path, copy, aside] =
        ["m.safetensors.index.json", "best.json", "aside"].map(|name| folder.path().join(name));
    save_step(&path, 1, 10).unwrap();
    fs::copy(&path, &aside).unwrap();
    // Even root cannot read a link to itself.
    std::os::unix::fs::symlink("best.json", &copy).unwrap();
    save_step(&path, 2, 10).unwrap();
    fs::rename(&aside, &copy).unwrap();
    assert_eq!([whole_step(&copy), whole_step(&path)], [1, 2]);
}

#[test]
fn a_folders_single_file_is_neither_removed_nor_left_to_hide_an_index() {
    let (folder, model) = (folder(), at_step(2, 10));
    save_step(folder.path(), 1, 10).unwrap();
    let mut save = save_of(&model);
    save.file_bytes(1);
    assert_fails(save.write(&folder).wait(), &["model.safetensors would hide the index"]);
    assert_eq!((whole_step(folder.path()), names_in(folder.path()).len()), (1, 1));
}

#[test]
fn a_link_is_replaced_not_followed_and_a_private_file_stays_private() {
    let folder = folder();
    let [blob, link] = ["blob", "m.safetensors"].map(|name| folder.path().join(name));
    save_step(&blob, 1, 10).unwrap();
    fs::set_permissions(&blob, fs::Permissions::from_mode(0o600)).unwrap();
    std::os::unix::fs::symlink("blob", &link).unwrap();
    save_step(&link, 2, 10).unwrap();
    assert_eq!([whole_step(&blob), whole_step(&link)], [1, 2]);
    assert_eq!(link.metadata().unwrap().permissions().mode() & 0o777, 0o600);
}

#[test]
fn saves_to_one_place_take_turns() {
    let folder = folder();
    let path = &folder.path().join("m.safetensors.index.json");
    std::thread::scope(|scope| {
        (0..4).for_each(|step| drop(scope.spawn(move || save_step(path, step, 1000).unwrap())))
    });
    assert!(whole_step(path) < 4 && names_in(folder.path()).len() == 4);
}

#[test]
fn a_mistake_is_found_before_anything_is_written() {
    let (folder, two) = (folder(), [1u8, 2]);
    for (name, shape, shard, words) in [
        ("b", 3, Shard::WHOLE, "takes 3 elements"),
        ("b", 4, Shard::even(0, 0, 2), "its shards hold only 2"),
        ("a", 2, Shard::WHOLE, "given twice"),
        ("__metadata__", 2, Shard::WHOLE, "keeps for metadata"),
    ] {
        let mut save = Save::new();
        save.tensor("a", &[2], &two);
        save.shard(name, &[shape], shard, &two);
        assert_fails(save.write(folder.path().join("new/")).wait(), &[name, words]);
    }
    assert_fails(
        save_step(&folder.path().join("none/m.safetensors"), 1, 1),
        &["none/m.safetensors", "there is no folder"],
    );
    assert_fails(save_step(&folder.path().join("config.json"), 1, 1), &["an index's name must end in"]);
    assert!(names_in(folder.path()).is_empty());
    save_step(&folder.path().join("new/deeper/"), 1, 1).unwrap();
    assert_eq!(whole_step(&folder.path().join("new/deeper")), 1);
}

#[test]
fn one_process_saves_shards_along_any_dimension() {
    let folder = folder();
    let model: Vec<_> = (0..3).map(|dim| Weights::new(format!("w{dim}"), &[5, 70, 301], dim)).collect();
    let parts: Vec<_> =
        (0..3).flat_map(|dim| [2, 0, 1].map(|part| (&model[dim], model[dim].even(dim, part, 3)))).collect();
    let mut save = Save::new();
    for (it, (shard, values)) in &parts {
        save.shard(&it.name, &it.shape, shard.clone(), values);
    }
    save.write(&folder).wait().unwrap();
    assert_holds(&Checkpoint::open(&folder).wait().unwrap(), &model);
}
