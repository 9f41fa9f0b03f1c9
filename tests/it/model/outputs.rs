//! Computes the outputs of an archive from the rules in the manual, without the engine's code.

use bytes::Bytes;

use super::archive::{
    ArchiveSpec, CORRUPT_MEMBER_PATH, CORRUPT_MEMBER_VARIANT, CSV_LINE_LEN, DEST_PREFIX, EntryContent,
    INNER_ARCHIVE_PATH, INNER_MEMBER_PATHS, Source, build_csv,
};
use super::step::{MemberFilter, OutputLayout};

/// An object that a run may write.
#[derive(Clone, Debug)]
pub struct ExpectedOutput {
    /// The complete key.
    pub key: String,
    /// The key that the member would have without `--split-size`.
    pub unsplit_key: String,
    pub member_path: String,
    /// The content before any compression by `--to gzip`.
    pub content: Bytes,
    pub is_gzip: bool,
    /// The output can be written before the checksum that covers it is verified.
    pub is_provisional: bool,
    /// The checksum that covers the output is incorrect.
    pub is_corrupt: bool,
    /// A later member of the tar has the same path.
    pub is_superseded: bool,
}

impl ExpectedOutput {
    pub fn is_split_file(&self) -> bool {
        self.key != self.unsplit_key
    }
}

/// The outputs of one version with one layout, before any filter.
#[derive(Clone, Debug)]
pub struct Expansion {
    pub outputs: Vec<ExpectedOutput>,
    /// The container is corrupt, so a run fails with any filter.
    is_container_corrupt: bool,
}

struct ExpectedMember {
    path: String,
    content: Bytes,
    is_inner: bool,
    is_corrupt: bool,
    is_superseded: bool,
}

impl Expansion {
    pub fn new(source: Source, archive: &ArchiveSpec, layout: OutputLayout) -> Self {
        let members = list_members(source, archive, layout.is_nested);
        Self {
            outputs: members.iter().flat_map(|member| list_member_outputs(source, member, layout)).collect(),
            is_container_corrupt: archive.is_corrupt && source.is_tar(),
        }
    }

    /// Returns the outputs that exist after a successful run with `filter`.
    pub fn iter_final_outputs(&self, filter: MemberFilter) -> impl Iterator<Item = &ExpectedOutput> {
        self.outputs.iter().filter(move |output| !output.is_superseded && filter.is_selected(&output.member_path))
    }

    /// Returns whether a run with `filter` can succeed.
    pub fn is_valid(&self, filter: MemberFilter) -> bool {
        !self.is_container_corrupt && self.iter_final_outputs(filter).all(|output| !output.is_corrupt)
    }

    pub fn has_final_key(&self, key: &str) -> bool {
        self.iter_final_outputs(MemberFilter::None).any(|output| output.key == key)
    }
}

fn list_members(source: Source, archive: &ArchiveSpec, is_nested: bool) -> Vec<ExpectedMember> {
    let is_stream_corrupt = archive.is_corrupt && matches!(source, Source::TarGz | Source::Gz);
    let create_member = |path: &str, content| ExpectedMember {
        path: path.into(),
        content,
        is_inner: false,
        is_corrupt: is_stream_corrupt,
        is_superseded: false,
    };
    let mut members: Vec<ExpectedMember> = Vec::new();
    for (index, &(path, entry_content)) in archive.entries.iter().enumerate() {
        if let (EntryContent::InnerArchive { csv_variant, is_corrupt }, true) = (entry_content, is_nested) {
            members.extend(INNER_MEMBER_PATHS.map(|inner_path| ExpectedMember {
                is_inner: true,
                is_corrupt: is_corrupt || is_stream_corrupt,
                ..create_member(&format!("i/{inner_path}"), build_csv(inner_path, csv_variant))
            }));
            continue;
        }
        let mut member = create_member(path, archive.build_entry_bytes(index));
        // For a repeated path, the last member of a tar is kept, and a zip's second member is renamed unless it is
        // equal.
        match members.iter_mut().rfind(|earlier| earlier.path == path) {
            Some(earlier) if source.is_tar() => earlier.is_superseded = true,
            Some(earlier) if earlier.content == member.content => continue,
            Some(_) => member.path = path.replace(".csv", "~2.csv"),
            None => {}
        }
        members.push(member);
    }
    if archive.is_corrupt && !is_stream_corrupt {
        let content = build_csv(CORRUPT_MEMBER_PATH, CORRUPT_MEMBER_VARIANT);
        members.push(ExpectedMember { is_corrupt: true, ..create_member(CORRUPT_MEMBER_PATH, content) });
    }
    members
}

fn format_key(source: Source, member_path: &str, layout: OutputLayout) -> String {
    let is_default_flat = layout.is_named || source == Source::Gz;
    let template = layout.key_template.unwrap_or(if is_default_flat { "{path}" } else { "{archive}/{path}" });
    let archive_stem = if source == Source::Gz { "k.csv" } else { &source.file_name()[..1] };
    format!("{DEST_PREFIX}{}", template.replace("{archive}", archive_stem).replace("{path}", member_path))
}

fn list_member_outputs(source: Source, member: &ExpectedMember, layout: OutputLayout) -> Vec<ExpectedOutput> {
    let is_gzip = layout.is_gzip && member.path != INNER_ARCHIVE_PATH;
    let key = format_key(source, &member.path, layout) + if is_gzip { ".gz" } else { "" };
    let unsplit_output = ExpectedOutput {
        key: key.clone(),
        unsplit_key: key.clone(),
        member_path: member.path.clone(),
        content: member.content.clone(),
        is_gzip,
        is_provisional: source == Source::TarGz || member.is_inner,
        is_corrupt: member.is_corrupt,
        is_superseded: member.is_superseded,
    };
    let Some(row_count) = layout.split_row_count.filter(|_| member.path.ends_with(".csv")) else {
        return vec![unsplit_output];
    };
    let (header, rows) = member.content.split_at(CSV_LINE_LEN);
    let (key_stem, key_suffix) = key.split_at(key.rfind(".csv").unwrap());
    let create_split_file = |(index, rows): (usize, &[u8])| ExpectedOutput {
        key: format!("{key_stem}-{:05}{key_suffix}", index + 1),
        content: [header, rows].concat().into(),
        is_provisional: true,
        ..unsplit_output.clone()
    };
    rows.chunks(row_count * CSV_LINE_LEN).enumerate().map(create_split_file).collect()
}
