use std::io::Write;

use flate2::write::GzEncoder;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use rondel_npy::Chunks;
use rondel_status::{Code, Result};
use rondel_tensor::{DType, PartialShape, Tensor};

use crate::read::tfrecord::masked_checksum;
use crate::{Feed, Input, Source, write};

/// -1 is an unknown size.
fn input(name: &str, dtype: DType, dims: &[i64]) -> Input {
    Input::new(name, dtype, PartialShape::from_signed(dims))
}

/// `word` is a source in which `@` stands for a folder, and `content` is in the file that it names.
fn open(word: &str, content: impl AsRef<[u8]>, inputs: &[Input]) -> Result<Vec<Feed>> {
    let folder = tempfile::tempdir()?;
    if let Some((_, name)) = word.split_once('@') {
        std::fs::write(folder.path().join(name.split('#').next().unwrap()), content)?;
    }
    let word = word.replace('@', &format!("{}/", folder.path().display()));
    let found = Source::parse(word.as_ref()).open_all(inputs)?;
    Ok(found.into_iter().map(|(_, feed)| feed).collect())
}

/// The feeds as they print, or the error.
fn show(word: &str, content: impl AsRef<[u8]>, inputs: &[Input]) -> String {
    match open(word, content, inputs) {
        Ok(feeds) => {
            Vec::from_iter(feeds.iter().map(|feed| feed.read().unwrap().to_string())).join("; ")
        }
        Err(error) => error.to_string(),
    }
}

#[track_caller]
fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "expected '{part}' in: {text}");
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Default::default());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn tfrecord(records: &[Vec<u8>]) -> Vec<u8> {
    let mut file = Vec::new();
    for record in records {
        for part in [&(record.len() as u64).to_le_bytes()[..], record] {
            file.extend(part);
            file.extend(masked_checksum(part));
        }
    }
    file
}

fn flats() -> [Input; 2] {
    [input("town", DType::String, &[-1]), input("floor_area", DType::F32, &[-1, 1])]
}

const FLATS: &str = r#"string[2] ["Ulm" "St. Paul"]; float32[2,1] [[71.5] [48]]"#;

#[test]
fn tables_as_people_save_them_read_like_a_clean_one() {
    let clean = "town,floor_area\nUlm,71.5\nSt. Paul,48\n";
    let utf16 = format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [utf16, gzip(clean.as_bytes())] {
        assert_eq!(show("@a.csv", bytes, &flats()), FLATS);
    }
    for text in [
        clean,
        "\u{feff}town,floor_area\r\nUlm,71.5\r\nSt. Paul,48",
        "town\tfloor_area\rUlm\t71.5\rSt. Paul\t4.8E1\r",
        "sep=;\r\ntown;floor_area\r\nUlm;71,5\r\n;\r\nSt. Paul;48\r\n;\r\n",
        " Town , Floor Area ,\n\n Ulm , \"71,5\" ,\n  \n \"St. Paul\", 48,\n",
        "# Exported today\nFlats,,\n,floor_area,town\n0,71.5,Ulm\n1,48,St. Paul\n",
    ] {
        assert_eq!(show("@a.CSV", text, &flats()), FLATS, "{text}");
    }
}

#[test]
fn json_feeds_by_columns_by_rows_and_as_serving_asks() {
    let columns = r#"{"floor_area": [71.5, "48"], "town": ["Ulm", "St. Paul"], "other": {}}"#;
    let first = r#"{"town": {"b64": "VWxt"}, "floor_area": 71.5}"#;
    let second = r#"{"floor_area": 48, "town": "St. Paul"}"#;
    for (name, text) in [
        ("@a.json", columns.to_owned()),
        ("@a.json", format!(r#"{{"signature_name": "", "inputs": {columns}}}"#)),
        ("@a.json", format!("[{first}, {second}]")),
        ("@a.json", format!(r#"{{"instances": [{first}, {second}]}}"#)),
        ("@a.json", format!("{first}\n{second}")),
        ("@a.jsonl", format!("\u{feff}{first}\r\n\r\n{second}\r\n")),
    ] {
        assert_eq!(show(name, &text, &flats()), FLATS, "{text}");
    }
}

#[test]
fn what_is_wrong_or_ambiguous_is_named_with_its_line() {
    let table = |rows: &str| show("@a.csv", format!("town;floor_area\r\n{rows}"), &flats());
    for (rows, part) in [
        (
            "\"a\nb\";1\nUlm;n/a",
            r#"line 4, column "floor_area": expected float32, but found "n/a""#,
        ),
        ("Ulm;", "line 2, column \"floor_area\": the value is missing"),
        ("Ulm;1e40", "1e40 does not fit float32"),
        ("Ulm;1,234\nGraz;7", "line 2: \"1,234\" is ambiguous"),
        ("Ulm;1.234\nGraz;7", "line 2: \"1.234\" is ambiguous"),
        ("Ulm;1.234\nGraz;7,5", "different decimal marks"),
        ("Ulm;1;2", "line 2: expected 2 fields, but found 3"),
        ("Ulm", "line 2: expected 2 fields, but found 1"),
        ("\"Ulm;1\nGraz;2", "line 2: a quote is never closed"),
    ] {
        assert_has(&table(rows), part);
    }
    assert_has(&show("@a.csv", b"town\nK\xf6ln", &flats()), "is not UTF-8");
    for (text, part) in [
        (r#"[{"town": "a"}, {}]"#, "every row needs 'town'"),
        (r#"{"town": ["a"], "town": ["b"]}"#, "twice"),
        (r#"{"town": [null]}"#, "'town': the value is missing"),
        (r#"{"floor_area": [[1], [2, 3]]}"#, "a list has 2 items, but earlier ones have 1"),
        (r#"{"floor_area": [[1], 2]}"#, "side by side"),
        (r#"{"a": 1, "b": 2}"#, r#"there are: "a", "b""#),
        (&format!(r#"{{"town": {}"#, "[".repeat(200)), "recursion limit"),
    ] {
        assert_has(&show("@a.json", text, &flats()), part);
    }
}

#[test]
fn values_take_the_declared_shape_if_there_is_one_way() {
    for (word, content, dims, expected) in [
        ("7", "", &[][..], "int32[] 7"),
        ("7", "", &[-1, 1], "int32[1,1] [[7]]"),
        ("[1,2]", "", &[-1, 1], "int32[2,1] [[1] [2]]"),
        ("[1,2]", "", &[-1, 2], "int32[1,2] [[1 2]]"),
        ("[1,2]", "", &[-1, -1], "as [2,1] or as [1,2]"),
        ("[1,2]", "", &[-1, 3], "the values have the shape [2], but 'x' takes int32[?,3]"),
        ("[1.5]", "", &[-1], "1.5 does not fit int32"),
        ("@a.csv", "4,3,2,1\n5,6,7,8", &[-1, 2, 2], "int32[2,2,2] [[[4 3] [2 1]] [[5 6] [7 8]]]"),
        ("@a.csv", ",a,b\n0,1.0,2\n", &[-1, 2], "int32[1,2] [[1 2]]"),
        ("@a.csv", "0,1\n1.0,2\n", &[-1, 2], "the names that pandas gives"),
        ("@a.csv", "a,b,c\n1,2,3", &[-1, 2], r#"choose among "a", "b", "c""#),
        ("@a.csv", "Report\n\na;b\n1;2", &[-1, 2], "int32[1,2] [[1 2]]"),
        (
            "@a.csv",
            "#DIV/0!,2\n3,4",
            &[-1, 2],
            r##"line 1, column 1: expected int32, but found "#"##,
        ),
        ("@a.csv", "n/a\n3", &[-1], "line 1, column 1: expected int32"),
        ("@a.csv", "X\n1,0\n2", &[-1], "int32[2] [1 2]"),
        ("@a.csv#c,a", "a,b,c\n1,2,3", &[-1, 2], "int32[1,2] [[3 1]]"),
        ("@a.csv", "x,y\n5,1\n5,2", &[], "int32[] 5"),
        ("@a.csv", "x,y\n5,1\n6,2", &[], "takes a scalar"),
        ("@a.txt", "# a b\n1e0  2\n\n3 4\n", &[-1, 2], "int32[2,2] [[1 2] [3 4]]"),
        ("@a.json", r#"{"logits": [1, 2]}"#, &[-1], "int32[2] [1 2]"),
        ("@a.jsonl#b", r#"{"a": 1, "b": 2}"#, &[-1], "int32[1] [2]"),
    ] {
        assert_has(&show(word, content, &[input("x", DType::I32, dims)]), expected);
    }
}

#[test]
fn a_table_is_strings_by_column_by_row_or_by_line() {
    let text = [input("text", DType::String, &[-1])];
    let table = "a,b\r\n1,\"x,\ny\"\r\n2,\"Fine\" I said\r\n";
    let strings = |word| open(word, table, &text).unwrap()[0].read().unwrap();
    let expected = |rows: &[&str]| {
        let rows = Vec::from_iter(rows.iter().map(|row| row.as_bytes().into()));
        Tensor::from_strings([rows.len()], rows).unwrap()
    };
    assert_eq!(strings("@a.csv#b"), expected(&["x,\ny", "\"Fine\" I said"]));
    assert_eq!(strings("rows:@a.csv"), expected(&["1,\"x,\ny\"", "2,\"Fine\" I said"]));
    assert_eq!(strings("lines:@a.csv"), expected(&["a,b", "1,\"x,", "y\"", "2,\"Fine\" I said"]));
    assert_eq!(strings("bytes:@a.csv"), expected(&[table]));
    assert_has(&show("@a.csv", table, &text), "rows:FILE");
    assert_eq!(show("@a.csv", "text\nyes, but; no\n", &text), r#"string[1] ["yes, but; no"]"#);
}

#[test]
fn arrays_are_narrowed_if_their_values_fit() {
    let feed = |array: Tensor, dtype| {
        show("@a.npy", rondel_npy::encode(&array).unwrap(), &[input("x", dtype, &[-1])])
    };
    assert_eq!(feed([0.1f64].into(), DType::F32), "float32[1] [0.1]");
    assert_eq!(feed([255i64].into(), DType::U8), "uint8[1] [255]");
    assert_eq!(feed([3i64].into(), DType::F16), "float16[1] [3]");
    assert_eq!(feed([1.0f64].into(), DType::I32), "float64[1] [1]");
    assert_has(&feed([0, 256i64].into(), DType::U8), "256 does not fit uint8");
    assert_has(&feed([-1i32].into(), DType::U64), "-1 does not fit uint64");
}

#[test]
fn a_record_as_tensorflow_writes_it_is_read() {
    let file = b"\x03\0\0\0\0\0\0\0\xb0\x99\x49\x0eabc\x6e\x57\xf1\x21";
    let examples = [input("examples", DType::String, &[-1])];
    assert_eq!(show("@train-00000", file, &examples), r#"string[1] ["abc"]"#);

    let length = (1u64 << 40).to_le_bytes();
    let huge = [&length[..], &masked_checksum(&length)].concat();
    assert_eq!(open("@a.tfrecord", huge, &examples).unwrap_err().code(), Code::ResourceExhausted);
}

fn strings() -> impl Strategy<Value = Vec<u8>> {
    let awkward = r#"([ '"=+@,;#\t\r\n\x00aé-]|\{"b64": "YQ=="\}){0,5}"#;
    prop_oneof![3 => awkward.prop_map(String::into_bytes), 1 => vec(any::<u8>(), 0..5)]
}

fn tensors(rows: usize) -> impl Strategy<Value = Tensor> {
    use DType::*;
    let dtypes = select(vec![Bool, I8, I64, U64, F16, BF16, F32, F64, C64, QU8, String, String]);
    (dtypes, vec(1..4usize, 0..3)).prop_flat_map(move |(dtype, mut dims)| {
        dims.insert(0, rows);
        let len: usize = dims.iter().product();
        let Some(size) = dtype.size() else {
            let tensor = move |all| Tensor::from_strings(&dims[..], all).unwrap();
            return vec(strings().prop_map_into(), len).prop_map(tensor).boxed();
        };
        let tensor = move |bytes: Vec<u8>| Tensor::from_bytes(dtype, &dims[..], &bytes).unwrap();
        // Text keeps no payload of a NaN.
        let has_no_nan = |tensor: &Tensor| {
            let mut text = Vec::new();
            write::json(&mut text, &[("", tensor)]).unwrap();
            !text.contains(&b'N')
        };
        vec(any::<u8>(), len * size).prop_map(tensor).prop_filter("NaN", has_no_nan).boxed()
    })
}

proptest! {
    #[test]
    fn what_is_written_is_read_back_in_any_order(
        arrays in (1..5usize).prop_flat_map(|rows| vec(tensors(rows), 1..4)),
        picks in vec(any::<Index>(), 0..6),
    ) {
        let names = ["a/b:0", "=c", "d, \"e\""];
        let named = Vec::from_iter(names.into_iter().zip(arrays.iter().map(|it| it as &dyn Chunks)));
        let declare = |&(name, array): &(&str, &dyn Chunks)| {
            Input::new(name, array.dtype(), PartialShape::UNKNOWN)
        };
        let inputs = Vec::from_iter(named.iter().map(declare));
        let mut files = [("@a.json", vec![]), ("@a.jsonl", vec![]), ("@a.csv", vec![])];
        write::json(&mut files[0].1, &named)?;
        write::json_lines(&mut files[1].1, &named)?;
        write::csv(&mut files[2].1, &named)?;
        let rows = Vec::from_iter(picks.iter().map(|pick| pick.index(arrays[0].dims()[0])));
        for (name, file) in files {
            let feeds = open(name, file, &inputs)?;
            prop_assert_eq!(feeds.len(), arrays.len());
            for (feed, array) in feeds.iter().zip(&arrays) {
                prop_assert_eq!(&feed.read()?, array, "{}", name);
                let batch = feed.take(&rows)?;
                for (place, &row) in rows.iter().enumerate() {
                    prop_assert_eq!(batch.rows(place..place + 1)?, array.rows(row..row + 1)?);
                }
            }
        }
    }

    #[test]
    fn no_cell_is_a_formula(string in strings()) {
        let mut file = Vec::new();
        write::csv(&mut file, &[("x", &Tensor::string(string))])?;
        let file = String::from_utf8(file)?;
        let cell = file.strip_prefix("x\n\"").unwrap();
        prop_assert!(!cell.starts_with(['\t', '\r']));
        prop_assert!(!cell.trim_start().starts_with(['=', '+', '-', '@']));
    }

    #[test]
    fn records_are_read_and_any_flipped_bit_is_found(
        records in vec(vec(any::<u8>(), 0..20), 1..5),
        is_compressed: bool,
        flipped: Index,
    ) {
        let read = |file: &[u8]| {
            let file = if is_compressed { gzip(file) } else { file.into() };
            open("@a.tfrecord", file, &[input("x", DType::String, &[-1])])?[0].read()
        };
        let mut file = tfrecord(&records);
        prop_assert!(read(&file)?.as_strings()?.iter().map(|it| &it[..]).eq(&records));
        let bit = flipped.index(file.len() * 8);
        file[bit / 8] ^= 1 << (bit % 8);
        prop_assert_eq!(read(&file).unwrap_err().code(), Code::DataLoss);
    }

    #[test]
    fn any_text_gives_an_error_or_a_feed_that_can_be_read(
        text in r#"(x|x\[[0-2]\]|"x":|"b64":|sep=|[\[\]{},;"\r\n\t #.01é-]){0,24}"#,
        word in select(vec!["@a.csv", "@a.json", "@a.jsonl", "@a.txt", "rows:@a.csv"]),
        dtype in select(vec![DType::String, DType::F32, DType::U8, DType::C64]),
    ) {
        for feed in open(word, text, &[Input::new("x", dtype, PartialShape::UNKNOWN)]).into_iter().flatten() {
            let tensor = feed.read()?;
            prop_assert_eq!((tensor.dtype(), tensor.shape()), (dtype, feed.shape()));
        }
    }
}
