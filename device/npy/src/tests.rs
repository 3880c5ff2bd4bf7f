use std::io::Write;
use std::os::unix::fs::{FileExt, PermissionsExt};

use proptest::prelude::*;
use proptest::sample::{Index, select};
use rondel_status::Code;
use rondel_tensor::{DType, Tensor, bf16};

use super::*;

fn npy(version: u8, descr: &str, fortran: &str, shape: &str, data: &[u8]) -> Vec<u8> {
    let text = format!("{{'descr': {descr}, 'fortran_order': {fortran}, 'shape': {shape}, }}\n");
    let len = (text.len() as u32).to_le_bytes();
    [
        b"\x93NUMPY",
        &[version, 0][..],
        &len[..if version == 1 { 2 } else { 4 }],
        text.as_bytes(),
        data,
    ]
    .concat()
}

fn compressed(name: &str, bytes: &[u8]) -> Vec<u8> {
    let mut zip = zip::ZipWriter::new(std::io::Cursor::new(Vec::new()));
    let options = zip::write::SimpleFileOptions::default()
        .compression_method(zip::CompressionMethod::Deflated);
    zip.start_file(name, options).unwrap();
    zip.write_all(bytes).unwrap();
    zip.finish().unwrap().into_inner()
}

fn read_file(bytes: &[u8]) -> Result<Tensor> {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(bytes).unwrap();
    read(file.path())
}

#[test]
fn every_version_and_order_gives_the_same_tensor() {
    let expected = Tensor::from_slice([2, 3], &[1i16, 2, 3, 4, 5, 6]).unwrap();
    for version in 1..=3 {
        let big = npy(version, "'>i2'", "False", "(2L, 3L)", &[0, 1, 0, 2, 0, 3, 0, 4, 0, 5, 0, 6]);
        let fortran =
            npy(version, "'<i2'", "True", "(2, 3)", &[1, 0, 4, 0, 2, 0, 5, 0, 3, 0, 6, 0]);
        for bytes in [compressed("a.npy", &big), big, fortran] {
            assert_eq!(read_file(&bytes).unwrap(), expected);
        }
    }
}

#[test]
fn text_becomes_strings() {
    let unicode = decode(&npy(1, "'>U2'", "False", "()", &[0, 0, 0, 0xe9, 0, 0, 0, 0])).unwrap();
    assert_eq!(unicode, Tensor::string("é"));
    let strings = Tensor::from_strings([2], vec![b"a\0b"[..].into(), b""[..].into()]).unwrap();
    assert_eq!(decode(&encode(&strings).unwrap()).unwrap(), strings);
}

#[test]
fn bfloat16_is_written_as_float32() {
    assert_eq!(
        decode(&encode(&Tensor::scalar(bf16::from_f32(1.5))).unwrap()).unwrap(),
        Tensor::scalar(1.5f32)
    );
}

#[test]
fn bad_files_are_named_for_what_they_are() {
    let cases = [
        (Vec::new(), "empty"),
        (b"1,2,3\n".to_vec(), "this is text"),
        (b"version https://git-lfs.github.com/spec/v1\n".to_vec(), "Git LFS"),
        (npy(1, "'|O'", "False", "(1,)", &[]), "pickled"),
        (npy(1, "[('a', '<f4')]", "False", "(1,)", &[]), "records"),
        (npy(1, "'<f4'", "False", "(1000000000000,)", &[0; 4]), "truncated"),
        (npy(1, "'<f4'", "False", "(-1,)", &[]), "no valid 'shape'"),
        (npy(9, "'<f4'", "False", "()", &[]), "version 9.0"),
        (compressed("a.npy", b"x")[..40].to_vec(), "damaged or truncated"),
    ];
    for (bytes, expected) in cases {
        let error = read_file(&bytes).unwrap_err();
        assert!(error.message().contains(expected), "{error}");
    }
}

#[test]
fn archives_keep_any_name_and_survive_a_failed_write() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("out.npz");
    let one = Tensor::scalar(1);
    let names = ["a/b:0", "../up", "é \"x\"", "x.npy", "x", ""];
    write_npz(&path, names.map(|name| (name, &one))).unwrap();
    let error = write_npz(&path, [("handle", &Tensor::variant(0))]).unwrap_err();
    assert_eq!(error.code(), Code::InvalidArgument);
    assert_eq!(read_npz(&path).unwrap(), names.map(|name| (name.to_owned(), one.clone())));
    assert_eq!(std::fs::read_dir(&folder).unwrap().count(), 1);
    assert!(read(&path).unwrap_err().message().contains("name one of its arrays"));
    assert_eq!(Array::open_preferring(&path, "x").unwrap().read().unwrap(), one);
}

#[test]
fn a_flipped_bit_in_an_archive_is_found() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("out.npz");
    write_npz(&path, [("a", &Tensor::zeros(DType::U8, [1000]).unwrap())]).unwrap();
    let mut bytes = std::fs::read(&path).unwrap();
    bytes[500] ^= 1;
    assert_eq!(read_file(&bytes).unwrap_err().code(), Code::DataLoss);
}

#[test]
fn damage_in_the_middle_of_a_large_archive_is_found() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("large.npz");
    write_npz(&path, [("a", &Tensor::zeros(DType::U8, [70 << 20]).unwrap())]).unwrap();
    assert_eq!(Array::open(&path).unwrap().take(&[1 << 20]).unwrap(), Tensor::from([0u8]));
    let file = std::fs::File::options().write(true).open(&path).unwrap();
    file.write_all_at(&[1], 35 << 20).unwrap();
    assert_eq!(Array::open(&path).unwrap_err().code(), Code::DataLoss);
}

#[test]
fn a_string_that_numpy_would_shorten_is_refused() {
    assert!(encode(&Tensor::string("ab\0")).unwrap_err().message().contains("NUL"));
}

#[test]
fn a_destination_is_checked_when_it_is_opened_and_keeps_its_link_and_mode() {
    let folder = tempfile::tempdir().unwrap();
    let at = |name: &str| folder.path().join(name);
    std::fs::write(at("file"), "").unwrap();
    for name in ["", "absent/a.npy", "file/a.npy", "absent/", &"long".repeat(100)] {
        assert!(Destination::open(at(name)).is_err(), "{name}");
    }

    std::os::unix::fs::symlink("real.npy", at("link.npy")).unwrap();
    write(at("link.npy"), &Tensor::scalar(1)).unwrap();
    std::fs::set_permissions(at("real.npy"), PermissionsExt::from_mode(0o640)).unwrap();
    write(at("link.npy"), &Tensor::scalar(2)).unwrap();
    assert_eq!(read(at("real.npy")).unwrap(), Tensor::scalar(2));
    assert_eq!(at("real.npy").metadata().unwrap().permissions().mode() & 0o777, 0o640);
    assert_eq!(std::fs::read_dir(&folder).unwrap().count(), 3);
}

proptest! {
    #[test]
    fn a_spool_puts_rows_in_their_places(
        order in (1..20usize).prop_flat_map(|rows| Just(Vec::from_iter(0..rows)).prop_shuffle()),
        batch_size in 1..5usize,
        width in 0..3usize,
        is_text: bool,
    ) {
        let rows = |places: &[usize]| {
            let values = places.iter().flat_map(|place| place * width..(place + 1) * width);
            let shape = [places.len(), width];
            if is_text {
                Tensor::from_strings(shape, values.map(|len| vec![b'x'; len][..].into()).collect())
            } else {
                Tensor::from_slice(shape, &Vec::from_iter(values.map(|value| value as i16)))
            }
        };
        let whole = rows(&Vec::from_iter(0..order.len()))?;
        let mut spool = Spool::new(&std::env::temp_dir(), whole.dtype(), whole.shape().clone())?;
        for places in order.chunks(batch_size) {
            spool.put(places, &rows(places)?)?;
        }
        prop_assert!(spool.put(&[order.len()], &rows(&[0])?).is_err());
        let mut bytes = Vec::new();
        encode_to(&mut bytes, &spool)?;
        prop_assert_eq!(decode(&bytes)?, whole);
    }

    #[test]
    fn rows_equal_indexing(a in 1..6usize, b in 0..4usize, c in 1..4usize, picks in prop::collection::vec(0..99usize, 0..9)) {
        let value = |i: usize, j: usize, k: usize| (i * 16 + j * 4 + k) as u8;
        let row = |i| (0..b * c).map(move |at| value(i, at / c, at % c));
        let by_row: Vec<u8> = (0..a).flat_map(row).collect();
        let by_column: Vec<u8> = (0..a * b * c).map(|at| value(at % a, at / a % b, at / a / b)).collect();
        let picks: Vec<usize> = picks.iter().map(|pick| pick % a).collect();
        for (fortran, data) in [("False", &by_row), ("True", &by_column)] {
            let bytes = npy(1, "'|u1'", fortran, &format!("({a}, {b}, {c})"), data);
            let array = Array::new(String::new(), source::Source::memory(bytes)).unwrap();
            let expected: Vec<u8> = picks.iter().copied().flat_map(row).collect();
            prop_assert_eq!(array.take(&picks)?, Tensor::from_slice([picks.len(), b, c], &expected)?);
            prop_assert_eq!(array.rows(1..a)?, Tensor::from_slice([a - 1, b, c], &by_row[b * c..])?);
            prop_assert_eq!(array.take(&[a]).unwrap_err().code(), Code::OutOfRange);
        }
    }

    #[test]
    fn any_header_gives_an_error_or_the_shape_that_it_declares(
        version in 1..=3u8,
        descr in select(&["'<f4'", "'>i8'", "'|b1'", "'|S3'", "'>U1'", "'<U0'", "'<U4294967295'", "'<V2'", "'é'", "''", "3"]),
        fortran in select(&["True", "False"]),
        dims in prop::collection::vec(select(&["0", "1", "2", "2", "3", "-1", "4294967296", "18446744073709551615", "x"]), 0..4),
        len in 0..300usize,
        rows in prop::collection::vec(select(&[0, 1, 2, 1 << 31, usize::MAX]), 0..4),
    ) {
        let bytes = npy(version, descr, fortran, &format!("({})", dims.join(", ")), &vec![1; len]);
        let Ok(array) = Array::new(String::new(), source::Source::memory(bytes)) else { return Ok(()) };
        prop_assert!(array.read().ok().is_none_or(|all| all.shape() == array.shape() && all.byte_len() <= len));
        prop_assert!(array.take(&rows).ok().is_none_or(|it| it.dims()[0] == rows.len() && it.dims()[1..] == array.shape()[1..]));
    }

    /// The sizes, offsets and counts of an archive lie just after the signatures of its records.
    #[test]
    fn a_wrong_record_gives_an_error_or_the_array(
        edits in prop::collection::vec((any::<Index>(), 2..23usize, select(&[0, 1, 8, 0xffff, 1 << 27, u32::MAX - 1, u32::MAX])), 1..4),
        deflated: bool,
    ) {
        let folder = tempfile::tempdir()?;
        let tensor = Tensor::from([1.5f32; 40]);
        let path = folder.path().join("a.npz");
        write_npz(&path, [("a", &tensor)])?;
        let mut bytes = if deflated { compressed("a.npy", &encode(&tensor)?) } else { std::fs::read(&path)? };
        let records = Vec::from_iter((0..bytes.len()).filter(|&at| bytes[at..].starts_with(b"PK")));
        for (record, field, value) in edits {
            for (old, new) in bytes.iter_mut().skip(record.get(&records) + 2 * field).zip(value.to_le_bytes()) {
                *old = new;
            }
        }
        prop_assert!(read_file(&bytes).ok().is_none_or(|read| read == tensor));
    }

    #[test]
    fn damage_gives_an_error_or_a_tensor_that_round_trips(edits in prop::collection::vec((0..400usize, any::<u8>()), 1..4), zipped: bool) {
        let clean = npy(1, "'<f4'", "True", "(2, 3)", &[7; 24]);
        let mut bytes = if zipped { compressed("a.npy", &clean) } else { clean };
        for (at, byte) in edits {
            let at = at % bytes.len();
            bytes[at] = byte;
        }
        if let Ok(tensor) = read_file(&bytes) {
            prop_assert_eq!(decode(&encode(&tensor)?)?, tensor);
        }
    }
}
