use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use proptest::prelude::*;
use proptest::sample::Index;
use rondel_status::{Code, Result, bail};
use rondel_tensor::{DType, Tensor};

use super::folder::FolderLock;
use super::layout::{Entry, index_path, mask, shard_path};
use super::*;
use crate::tests::{damage, damaged, tensors};
use crate::wire;

const EXTREMES: [u64; 10] = [0, 1, 2, 3, 7, 10, 1 << 31, 1 << 40, i64::MAX as u64, u64::MAX];

fn writer(tensor: impl Into<Tensor>) -> CheckpointWriter {
    let mut writer = CheckpointWriter::new();
    writer.add("w", tensor.into()).unwrap();
    writer
}

fn listing(folder: &Path) -> Vec<String> {
    let mut names: Vec<_> = fs::read_dir(folder)
        .unwrap()
        .map(|it| it.unwrap().file_name().into_string().unwrap())
        .collect();
    names.sort();
    names
}

#[test]
fn a_save_that_stops_anywhere_leaves_the_old_or_the_new_checkpoint() {
    for (stop, expected) in [(1, 1), (2, 2), (3, 2), (4, 2)] {
        let folder = tempfile::tempdir().unwrap();
        let prefix = folder.path().join("model");
        writer(1).write(&prefix).unwrap();
        let mut stage = 0;
        let mut staged = || {
            stage += 1;
            if stage == stop { bail!(Aborted, "killed") } else { Ok(()) }
        };
        let transaction = Transaction::begin(&prefix, &|| Ok(())).unwrap();
        assert!(transaction.replace(&writer(2), &mut staged).is_err());
        drop(transaction);
        assert_eq!(Checkpoint::open(&prefix).unwrap().read("w").unwrap(), Tensor::scalar(expected));

        writer(3).write(&prefix).unwrap();
        assert_eq!(Checkpoint::open(&prefix).unwrap().read("w").unwrap(), Tensor::scalar(3));
        assert_eq!(listing(folder.path()), ["model.data-00000-of-00001", "model.index"]);
    }
}

fn read(prefix: &Path) -> Tensor {
    Checkpoint::open(prefix).unwrap().read("w").unwrap()
}

#[test]
fn readers_beside_writers_always_get_one_whole_checkpoint() {
    let folder = tempfile::tempdir().unwrap();
    let prefix = folder.path().join("model");
    let save = |value: i32| {
        let mut writer = writer([value; 100]);
        writer.add("again", value.into()).unwrap();
        writer.write(&prefix).unwrap();
    };
    save(0);
    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Ordering::Relaxed) {
                let checkpoint = Checkpoint::open(&prefix).unwrap();
                let value: i32 = checkpoint.read("again").unwrap().item().unwrap();
                assert_eq!(checkpoint.read("w").unwrap(), Tensor::from([value; 100]));
            }
        });
        let writers =
            [100, 200, 300].map(|first| scope.spawn(move || (first..first + 15).for_each(save)));
        let outcomes = writers.map(|writer| writer.join());
        is_done.store(true, Ordering::Relaxed);
        assert!(outcomes.iter().all(Result::is_ok));
    });
    assert_eq!(read(&prefix).as_slice::<i32>().unwrap()[0] % 100, 14);
    assert_eq!(listing(folder.path()), ["model.data-00000-of-00001", "model.index"]);
}

#[test]
fn an_open_checkpoint_outlives_its_replacement() {
    let folder = tempfile::tempdir().unwrap();
    let prefix = folder.path().join("model");
    writer(1).write(&prefix).unwrap();
    let old = Checkpoint::open(&prefix).unwrap();
    assert!(!old.is_replaced());
    writer(2).write(&prefix).unwrap();
    assert!(old.is_replaced());
    assert_eq!(old.read("w").unwrap(), Tensor::scalar(1));
    assert_ne!(old.fingerprint(), Checkpoint::open(&prefix).unwrap().fingerprint());
}

/// Copies a folder. Nobody holds the locks of the copy, as if its writers had been killed.
fn snapshot(from: &Path, to: &Path) {
    fs::create_dir_all(to).unwrap();
    for name in listing(from) {
        if from.join(&name).is_dir() {
            snapshot(&from.join(&name), &to.join(&name));
        } else {
            fs::copy(from.join(&name), to.join(&name)).unwrap();
        }
    }
}

#[test]
fn the_next_save_in_a_folder_removes_what_a_kill_left() {
    let folder = tempfile::tempdir().unwrap();
    let prefix = folder.path().join("live/model");
    writer(1).write(&prefix).unwrap();
    let mut killed = Vec::new();
    let mut kill = || {
        killed.push(folder.path().join(killed.len().to_string()));
        snapshot(&folder.path().join("live"), &killed[killed.len() - 1]);
        Ok(())
    };
    Transaction::begin(&prefix, &|| Ok(())).unwrap().replace(&writer(2), &mut kill).unwrap();
    assert_eq!(killed.len(), 4);
    for (folder, expected) in killed.iter().zip([1, 2, 2, 2]) {
        fs::write(folder.join(".saving-stray"), "").unwrap();
        writer(3).write(folder.join("other")).unwrap();
        assert_eq!(read(&folder.join("model")), Tensor::scalar(expected));
        assert_eq!(listing(folder).len(), 4, "{:?}", listing(folder));
    }
}

#[test]
fn a_save_leaves_the_files_of_a_living_writer_alone() {
    let folder = tempfile::tempdir().unwrap();
    let prefix = folder.path().join("model");
    let slow = Transaction::begin(&prefix, &|| Ok(())).unwrap();
    let elsewhere = folder.path().join(".saving-elsewhere");
    fs::create_dir(&elsewhere).unwrap();
    fs::write(elsewhere.join("owner"), "another host\0model").unwrap();
    writer(1).write(&prefix).unwrap();
    slow.commit(&writer(2)).unwrap();
    assert_eq!(read(&prefix), Tensor::scalar(2));
    assert!(elsewhere.exists());
}

#[test]
fn the_caller_can_end_the_wait_for_another_writer() {
    let folder = tempfile::tempdir().unwrap();
    let _other = FolderLock::acquire(folder.path(), &|| Ok(())).unwrap();
    let error = Transaction::begin(&folder.path().join("model"), &|| bail!(Cancelled, "enough"))
        .unwrap_err();
    assert_eq!(error.code(), Code::Cancelled);
    assert!(error.message().contains("another writer's lock"), "{error}");
}

#[test]
fn a_save_keeps_the_modes_of_the_files() {
    let folder = tempfile::tempdir().unwrap();
    let prefix = folder.path().join("model");
    writer(1).write(&prefix).unwrap();
    let modes = [(index_path(&prefix), 0o640), (shard_path(&prefix, 0, 1), 0o400)];
    for (path, mode) in &modes {
        fs::set_permissions(path, Permissions::from_mode(*mode)).unwrap();
    }
    writer(2).write(&prefix).unwrap();
    for (path, mode) in modes {
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, mode);
    }
}

#[test]
fn the_checkpoint_file_of_a_folder_names_the_latest_save() {
    let folder = tempfile::tempdir().unwrap();
    let state = folder.path().join("checkpoint");
    let save = |name: &str| {
        let prefix = folder.path().join(name);
        Transaction::begin(&prefix, &|| Ok(())).unwrap().commit_as_latest(&writer(1)).unwrap();
        prefix
    };
    save("first");
    assert!(!state.exists());

    let by_tensorflow = "model_checkpoint_path: \"/moved/first\"\n\
                         all_model_checkpoint_paths: \"/moved/first\"\n\
                         all_model_checkpoint_timestamps: 1.5\n\
                         last_preserved_timestamp: 0.5\n";
    fs::write(&state, by_tensorflow).unwrap();
    assert_eq!(Checkpoint::locate(&folder), folder.path().join("first"));
    for name in ["se\"cönd", "first", "first"] {
        assert_eq!(save(name), Checkpoint::locate(&folder));
    }
    let text = fs::read_to_string(&state).unwrap();
    assert_eq!(text.matches("all_model_checkpoint_paths").count(), 2, "{text}");
    assert_eq!(text.matches("all_model_checkpoint_timestamps").count(), 2, "{text}");
    assert!(text.ends_with("last_preserved_timestamp: 0.5\n"), "{text}");

    fs::write(&state, "my own notes").unwrap();
    save("first");
    assert_eq!(fs::read_to_string(&state).unwrap(), "my own notes");
}

#[test]
fn a_check_finds_impossible_prefixes_and_leaves_nothing() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("file"), "").unwrap();
    fs::create_dir(folder.path().join("taken.index")).unwrap();
    std::os::unix::fs::symlink("nowhere", folder.path().join("link")).unwrap();
    let check = |prefix: &str| Transaction::check(&folder.path().join(prefix), &|| Ok(()));
    check("model").unwrap();
    check("new/deeper/model").unwrap();
    // The index's name fits, and only the shard's does not.
    let long = "x".repeat(240);
    let long_folder = format!("new/{long}{long}/model");
    for (prefix, why) in [
        ("file/model", "file is not a folder"),
        ("file/deeper/model", "file is not a folder"),
        ("link/model", "link is not a folder"),
        ("taken", "taken.index is a folder"),
        (&long, "too long"),
        (&long_folder, "too long"),
    ] {
        let error = check(prefix).unwrap_err();
        assert!(error.message().contains(why), "{prefix}: {error}");
    }
    assert_eq!(listing(folder.path()), ["file", "link", "taken.index"]);
}

#[test]
fn a_failed_save_changes_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let prefix = folder.path().join("model");
    writer(1).write(&prefix).unwrap();
    assert!(
        writer(Tensor::variant(0)).write(&prefix).unwrap_err().message().contains("the tensor 'w'")
    );
    assert_eq!(listing(folder.path()).len(), 2);
    assert_eq!(
        Checkpoint::open(Checkpoint::locate(index_path(&prefix))).unwrap().read("w").unwrap(),
        Tensor::scalar(1)
    );
}

#[test]
fn slices_merge_and_are_cut_anew() {
    let folder = tempfile::tempdir().unwrap();
    let mut merged = CheckpointWriter::new();
    for (name, slice, values) in
        [("a", "2 4 -:0,2", [0, 1, 4, 5]), ("b", "2 4 -:2,2", [2, 3, 6, 7])]
    {
        let mut part = CheckpointWriter::new();
        part.add_slice("w", &slice.parse().unwrap(), Tensor::from_slice([2, 2], &values).unwrap())
            .unwrap();
        part.write(folder.path().join(name)).unwrap();
        let part = Checkpoint::open(folder.path().join(name)).unwrap();
        assert_eq!(part.read("w").unwrap_err().code(), Code::DataLoss);
        merged.merge(part).unwrap();
    }
    merged.write(folder.path().join("all")).unwrap();
    let all = Checkpoint::open(folder.path().join("all")).unwrap();
    assert_eq!(
        all.read("w").unwrap(),
        Tensor::from_slice([2, 4], &[0, 1, 2, 3, 4, 5, 6, 7]).unwrap()
    );
    let middle = all.read_slice("w", &"2 4 1,1:1,2".parse().unwrap()).unwrap();
    assert_eq!(middle, Tensor::from_slice([1, 2], &[5, 6]).unwrap());
    assert_eq!(all.tensors().count(), 1);
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(40))]

    #[test]
    fn damage_is_found_or_harmless(tensors in prop::collection::vec(tensors(), 1..600), edits in damage(), index: bool) {
        let folder = tempfile::tempdir()?;
        let prefix = folder.path().join("model");
        let mut writer = CheckpointWriter::new();
        writer.add("padding", Tensor::scalar(0))?;
        tensors.iter().enumerate().try_for_each(|(at, tensor)| writer.add(&format!("t/{at}"), tensor.clone()))?;
        writer.write(&prefix)?;
        let read_all = || -> Result<Vec<Tensor>> {
            let checkpoint = Checkpoint::open(&prefix)?;
            (0..tensors.len()).map(|at| checkpoint.read(&format!("t/{at}"))).collect()
        };
        prop_assert_eq!(&read_all()?, &tensors);

        let file = if index { index_path(&prefix) } else { shard_path(&prefix, 0, 1) };
        fs::write(&file, damaged(fs::read(&file)?, &edits))?;
        prop_assert!(read_all().ok().is_none_or(|read| read == tensors));
        if let Ok(checkpoint) = Checkpoint::open(&prefix) {
            for (name, ..) in checkpoint.tensors() {
                prop_assert_eq!(checkpoint.verify(name, None), checkpoint.read(name).map(drop));
            }
        }
    }
}

/// A table of one block, which `store` makes from the plain one and ends with the byte that names
/// its compression.
fn table_with_block(entries: &[(&[u8], Vec<u8>)], store: impl Fn(&[u8]) -> Vec<u8>) -> Vec<u8> {
    let mut plain = Vec::new();
    table::write_block(&mut plain, entries);
    let mut table = store(&plain[..plain.len() - 5]);
    let mut handle = vec![0];
    wire::write_varint(&mut handle, table.len() as u64 - 1);
    table.extend(mask(crc32c::crc32c(&table)).to_le_bytes());
    table::finish(table, &[(b"z", handle)])
}

fn snappy(block: &[u8]) -> Vec<u8> {
    [snap::raw::Encoder::new().compress_vec(block).unwrap(), vec![1]].concat()
}

/// Writes a whole tensor, one in slices, and strings. Returns the entries of their index.
fn sample(prefix: &Path) -> Vec<(Vec<u8>, Entry)> {
    let mut writer = writer([1.0f32; 6]);
    for slice in ["2 3 0,1:-", "2 3 1,1:-"] {
        writer
            .add_slice(
                "p",
                &slice.parse().unwrap(),
                Tensor::from_slice([1, 3], &[1, 2, 3]).unwrap(),
            )
            .unwrap();
    }
    writer
        .add("s", Tensor::from_strings([2], vec![b"ab"[..].into(), b""[..].into()]).unwrap())
        .unwrap();
    writer.write(prefix).unwrap();
    Checkpoint::open(prefix).unwrap().entries.into_iter().collect()
}

fn encoded(entries: &[(Vec<u8>, Entry)]) -> Vec<(&[u8], Vec<u8>)> {
    [(&[][..], vec![8, 1])]
        .into_iter()
        .chain(entries.iter().map(|(key, entry)| (&key[..], entry.encode())))
        .collect()
}

#[test]
fn a_compressed_index_is_read_unless_it_declares_too_much() {
    let folder = tempfile::tempdir().unwrap();
    let prefix = folder.path().join("model");
    let entries = sample(&prefix);
    fs::write(index_path(&prefix), table_with_block(&encoded(&entries), snappy)).unwrap();
    assert_eq!(Checkpoint::open(&prefix).unwrap().read("w").unwrap(), Tensor::from([1.0f32; 6]));

    fs::write(
        index_path(&prefix),
        table_with_block(&[], |_| vec![0xff, 0xff, 0xff, 0xff, 0x0f, 0, 0, 1]),
    )
    .unwrap();
    assert!(
        Checkpoint::open(&prefix).unwrap_err().message().contains("declares more than it can hold")
    );
}

proptest! {
    /// Wrong fields and damaged blocks behind valid checksums, as a faulty writer would leave them.
    #[test]
    fn a_wrong_index_gives_an_error_or_the_shapes_that_it_declares(
        changes in prop::collection::vec((any::<Index>(), 0..7, prop::sample::select(&EXTREMES)), 0..4),
        edits in prop::option::of(damage()),
        compressed: bool,
    ) {
        let folder = tempfile::tempdir()?;
        let prefix = folder.path().join("model");
        let mut entries = sample(&prefix);
        for (pick, field, value) in changes {
            let entry = &mut pick.get_mut(&mut entries).1;
            match field {
                0 => entry.dtype = DType::from_number(value as i32),
                1 => entry.shape.push(value as usize),
                2 => entry.shape.iter_mut().take(1).for_each(|size| *size = value as usize),
                3 => entry.offset = value,
                4 => entry.size = value,
                5 => entry.slices.extend(format!("{value} 3 0,{value}:-").parse()),
                _ => entry.slices.extend(entry.slices.clone()),
            }
        }
        let store = |block: &[u8]| {
            let stored = if compressed { snappy(block) } else { [block, &[0]].concat() };
            damaged(stored, edits.as_deref().unwrap_or_default())
        };
        fs::write(index_path(&prefix), table_with_block(&encoded(&entries), store))?;
        let Ok(checkpoint) = Checkpoint::open(&prefix) else { return Ok(()) };
        for (name, dtype, shape) in checkpoint.tensors() {
            prop_assert!(checkpoint.read(name).ok().is_none_or(|it| (it.dtype(), it.shape()) == (dtype, shape)));
        }
    }
}
