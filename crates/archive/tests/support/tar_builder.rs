//! Builds tars block by block, in every header variant and sparse format.

use super::data::generate_random_bytes;

/// An offset in a header, and the bytes to write there.
pub type HeaderField<'a> = (usize, &'a [u8]);

pub const GNU_MAGIC: HeaderField = (257, b"ustar  \0");
pub const POSIX_MAGIC: HeaderField = (257, b"ustar\x0000");
pub const SIZE_OFFSET: usize = 124;
pub const LINK_NAME_OFFSET: usize = 157;
pub const PREFIX_OFFSET: usize = 345;
pub const END_MARKER: &[u8] = &[0; 1024];

/// Builds a GNU tar of `files` with the `tar` crate.
pub fn build_tar(files: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<[u8]>)>) -> Vec<u8> {
    let mut builder = tar::Builder::new(Vec::new());
    for (path, data) in files {
        let mut header = tar::Header::new_gnu();
        header.set_size(data.as_ref().len() as u64);
        builder.append_data(&mut header, path.as_ref(), data.as_ref()).unwrap();
    }
    builder.into_inner().unwrap()
}

/// Builds a v7 header, overwrites `fields` in it, and appends the padded `data`.
pub fn build_entry(name: impl AsRef<[u8]>, type_flag: u8, fields: &[HeaderField], data: &[u8]) -> Vec<u8> {
    let mut header = tar::Header::new_old();
    header.set_size(data.len() as u64);
    for (offset, bytes) in [(0, name.as_ref()), (156, &[type_flag])].iter().chain(fields) {
        header.as_mut_bytes()[*offset..offset + bytes.len()].copy_from_slice(bytes);
    }
    header.set_cksum();
    [header.as_bytes(), &pad_to_block(data)[..]].concat()
}

/// Builds a regular file with a GNU header.
pub fn build_file_entry(name: impl AsRef<[u8]>, data: &[u8]) -> Vec<u8> {
    build_entry(name, b'0', &[GNU_MAGIC], data)
}

pub fn build_long_name_entry(type_flag: u8, name: &[u8]) -> Vec<u8> {
    build_entry("././@LongLink", type_flag, &[GNU_MAGIC], name)
}

pub fn build_pax_header(type_flag: u8, records: &[(&str, &str)]) -> Vec<u8> {
    // The length has seven digits, and includes itself, the space, the `=` and the newline.
    let format_record = |(key, value): &(&str, &str)| format!("{:07} {key}={value}\n", key.len() + value.len() + 10);
    build_entry(
        "PaxHeader",
        type_flag,
        &[POSIX_MAGIC],
        records.iter().map(format_record).collect::<String>().as_bytes(),
    )
}

/// Encodes each of `values` as a 12-byte field.
pub fn encode_octal(values: &[usize]) -> Vec<u8> {
    values.iter().flat_map(|value| format!("{value:011o}\0").into_bytes()).collect()
}

fn pad_to_block(data: &[u8]) -> Vec<u8> {
    [data, &END_MARKER[..data.len().next_multiple_of(512) - data.len()]].concat()
}

/// A file `s` with holes at both ends and between six regions.
pub struct SparseFixture {
    pub content: Vec<u8>,
    /// The name of each sparse format, and the member's blocks in that format, with no end marker.
    pub encodings: Vec<(&'static str, Vec<u8>)>,
}

pub fn build_sparse_fixture() -> SparseFixture {
    let stored_data = generate_random_bytes(1, 6 * 512);
    let map: Vec<usize> = (0..6).flat_map(|index| [512 + 1024 * index, 512]).chain([7000, 0]).collect();
    let mut content = vec![0; 7000];
    for (region, bytes) in map.chunks(2).zip(stored_data.chunks(512)) {
        content[region[0]..][..512].copy_from_slice(bytes);
    }

    let build_with_extension_block = |fields: &[HeaderField], extension_values: &[usize]| {
        let mut bytes = build_entry("s", b'S', fields, &stored_data);
        bytes.splice(512..512, pad_to_block(&encode_octal(extension_values)));
        bytes
    };
    let header_map = encode_octal(&map[..8]);
    let size = encode_octal(&[7000]);
    let old_gnu = build_with_extension_block(&[GNU_MAGIC, (386, &header_map), (482, &[1]), (483, &size)], &map[8..]);
    let old_star = build_with_extension_block(&[POSIX_MAGIC, (355, &[1]), (356, &header_map), (452, &size)], &map[8..]);
    let star = build_with_extension_block(&[POSIX_MAGIC, (452, &size)], &map);

    let decimal_map: Vec<_> = map.iter().map(usize::to_string).collect();
    let keys = ["GNU.sparse.offset", "GNU.sparse.numbytes"].into_iter().cycle();
    let records: Vec<_> =
        keys.zip(decimal_map.iter().map(String::as_str)).chain([("GNU.sparse.size", "7000")]).collect();
    let pax_0_0 = [build_pax_header(b'x', &records), build_entry("s", b'0', &[POSIX_MAGIC], &stored_data)].concat();

    let build_with_pax_record = |record: (&str, &str), data: &[u8]| {
        let records =
            [("GNU.sparse.name", "s"), ("GNU.sparse.realsize", "7000"), ("path", "GNUSparseFile.0/s"), record];
        [build_pax_header(b'x', &records), build_entry("GNUSparseFile.0/s", b'0', &[POSIX_MAGIC], data)].concat()
    };
    let pax_0_1 = build_with_pax_record(("GNU.sparse.map", &decimal_map.join(",")), &stored_data);
    let text_map = pad_to_block(format!("7\n{}\n", decimal_map.join("\n")).as_bytes());
    let pax_1_0 = build_with_pax_record(("GNU.sparse.major", "1"), &[&text_map[..], &stored_data].concat());

    let encodings = vec![
        ("old GNU", old_gnu),
        ("old star", old_star),
        ("star", star),
        ("PAX 0.0", pax_0_0),
        ("PAX 0.1", pax_0_1),
        ("PAX 1.0", pax_1_0),
    ];
    SparseFixture { content, encodings }
}
