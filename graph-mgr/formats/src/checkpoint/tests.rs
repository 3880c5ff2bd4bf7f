use std::fs;

use proptest::prelude::*;
use proptest::sample::Index;
use rondel_status::{Code, bail};
use rondel_tensor::Tensor;

use super::*;
use crate::tests::{damage, damaged, tensors};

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
        assert_eq!(
            writer(2).write_in_stages(&prefix, &mut staged).unwrap_err().code(),
            Code::Aborted
        );
        assert_eq!(Checkpoint::open(&prefix).unwrap().read("w").unwrap(), Tensor::scalar(expected));

        writer(3).write(&prefix).unwrap();
        assert_eq!(Checkpoint::open(&prefix).unwrap().read("w").unwrap(), Tensor::scalar(3));
        assert_eq!(listing(folder.path()), ["model.data-00000-of-00001", "model.index"]);
    }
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
