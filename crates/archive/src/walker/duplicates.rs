//! Resolves the members of a zip or 7z that have the same path.
//!
//! The first member keeps its path. A later member with the same content as an earlier member becomes
//! [`SpecialFileKind::Duplicate`]. Any other duplicate is renamed with a number (`a~2.csv`) that no member of the
//! archive uses.
//!
//! The tables contain indexes, hashes and numbers but no paths, so their size does not depend on the length of names.
//! Apart from sorting, the time is linear in the size of the directory.

use std::collections::{HashMap, HashSet};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Write};

use parking_lot::Mutex;
use s3unpack_core::{Error, Result, split_extension};
use sha2::{Digest, Sha256};

use super::context::Walker;
use super::directory::Directory;
use super::member::Member;
use super::resources::GrowableReservation;
use super::visitor::{MemberAction, MemberBody, Visitor, is_member_scoped};
use crate::format::{MemberKind, SpecialFileKind};

/// The bytes that one member with a duplicate path occupies in all tables together, including their unused capacity.
const MEMORY_PER_DUPLICATE: u64 = 384;

type ContentDigest = [u8; 32];

/// The change to each member that repeats an earlier path, by member index.
pub(super) struct DuplicateRenames {
    resolutions: HashMap<u64, DuplicateResolution>,
    _reservation: Box<dyn GrowableReservation>,
}

enum DuplicateResolution {
    /// The content equals that of an earlier member with the same path.
    Omit,
    AppendNumber(u64),
}

impl DuplicateRenames {
    pub fn apply_to(&self, member: &mut Member) {
        match self.resolutions.get(&member.index) {
            Some(DuplicateResolution::Omit) => member.kind = MemberKind::Special { kind: SpecialFileKind::Duplicate },
            Some(DuplicateResolution::AppendNumber(number)) => member.path = append_number(&member.path, *number),
            None => {}
        }
    }
}

/// Finds and resolves duplicate paths. `check_member` is called for each readable member before any is decoded.
pub(super) fn find_duplicates(
    walker: &Walker<'_>,
    directory: &dyn Directory,
    check_member: impl FnMut(&Member) -> Result<()>,
) -> Result<DuplicateRenames> {
    let mut reservation = walker.resources.create_growable_reservation();
    let index_memory = (directory.member_count() * size_of::<HashedPath>()) as u64;
    reservation.grow_to(index_memory)?;
    let path_index = PathIndex::build(directory, check_member)?;
    let duplicate_count: usize = path_index.iter_repeated_hashes().map(<[_]>::len).sum();
    reservation.grow_to(index_memory + duplicate_count as u64 * MEMORY_PER_DUPLICATE)?;

    let groups = path_index.group_equal_paths();
    let digests = compute_digests(walker, directory, select_equal_sizes(&groups))?;
    let mut resolutions = HashMap::new();
    for group in &groups {
        resolve_group(group, &digests, &path_index, &mut resolutions);
    }
    Ok(DuplicateRenames { resolutions, _reservation: reservation })
}

/// Resolves one group of members with the same path.
///
/// [`append_number`] is injective, so two groups never generate the same path. For the same reason each member of the
/// archive excludes at most one number in one group, which bounds the iterations of the inner loop over all groups.
fn resolve_group(
    group: &[PathOccurrence],
    digests: &HashMap<u64, ContentDigest>,
    path_index: &PathIndex<'_>,
    resolutions: &mut HashMap<u64, DuplicateResolution>,
) {
    let path = path_index.directory.get_member(group[0].index as usize).path;
    let mut distinct_digests = HashSet::new();
    let mut number = 0;
    for occurrence in group {
        if digests.get(&occurrence.index).is_some_and(|digest| !distinct_digests.insert(digest)) {
            resolutions.insert(occurrence.index, DuplicateResolution::Omit);
            continue;
        }
        number += 1;
        if number > 1 {
            while path_index.contains(&append_number(&path, number)) {
                number += 1;
            }
            resolutions.insert(occurrence.index, DuplicateResolution::AppendNumber(number));
        }
    }
}

/// Inserts `number` before the extension: `d/a.csv` becomes `d/a~2.csv`.
fn append_number(path: &str, number: u64) -> String {
    let (stem, extension) = split_extension(path);
    format!("{stem}~{number}{extension}")
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct HashedPath {
    hash: u64,
    index: usize,
}

/// One of several members with the same path.
struct PathOccurrence {
    index: u64,
    listing_position: u64,
    size: Option<u64>,
}

/// The readable members of a directory, sorted by a keyed hash of their paths, so that collisions cannot be crafted.
struct PathIndex<'a> {
    directory: &'a dyn Directory,
    hasher: RandomState,
    paths: Vec<HashedPath>,
}

impl<'a> PathIndex<'a> {
    fn build(directory: &'a dyn Directory, mut check_member: impl FnMut(&Member) -> Result<()>) -> Result<Self> {
        let hasher = RandomState::new();
        let mut paths = Vec::with_capacity(directory.member_count());
        for index in 0..directory.member_count() {
            let member = directory.get_member(index);
            if member.is_readable() {
                check_member(&member)?;
                paths.push(HashedPath { hash: hasher.hash_one(member.path.as_str()), index });
            }
        }
        paths.sort_unstable();
        Ok(Self { directory, hasher, paths })
    }

    fn contains(&self, path: &str) -> bool {
        let hash = self.hasher.hash_one(path);
        let start = self.paths.partition_point(|entry| entry.hash < hash);
        let mut candidates = self.paths[start..].iter().take_while(|entry| entry.hash == hash);
        candidates.any(|entry| self.directory.get_member(entry.index).path == path)
    }

    fn iter_repeated_hashes(&self) -> impl Iterator<Item = &[HashedPath]> {
        self.paths.chunk_by(|left, right| left.hash == right.hash).filter(|entries| entries.len() > 1)
    }

    /// Returns the groups of two or more members with the same path, each in listing order.
    fn group_equal_paths(&self) -> Vec<Vec<PathOccurrence>> {
        let mut groups = Vec::new();
        for entries in self.iter_repeated_hashes() {
            // The map has more than one key only after a hash collision.
            let mut groups_by_path: HashMap<String, Vec<PathOccurrence>> = HashMap::new();
            for entry in entries {
                let Member { path, index, size, .. } = self.directory.get_member(entry.index);
                let listing_position = self.directory.get_listing_position(entry.index);
                groups_by_path.entry(path).or_default().push(PathOccurrence { index, listing_position, size });
            }
            groups.extend(groups_by_path.into_values().filter(|group| group.len() > 1));
        }
        for group in &mut groups {
            group.sort_unstable_by_key(|occurrence| occurrence.listing_position);
        }
        groups
    }
}

/// Returns the indexes of the members that have the same path and the same size as another member.
fn select_equal_sizes(groups: &[Vec<PathOccurrence>]) -> HashSet<u64> {
    let mut indexes = HashSet::new();
    for group in groups {
        let mut first_index_by_size = HashMap::new();
        for occurrence in group {
            let first_index = *first_index_by_size.entry(occurrence.size).or_insert(occurrence.index);
            if first_index != occurrence.index {
                indexes.extend([first_index, occurrence.index]);
            }
        }
    }
    indexes
}

/// Decodes the members at `indexes` and returns their SHA-256 digests. A CRC-32 collides too easily to prove equality.
fn compute_digests(
    walker: &Walker<'_>,
    directory: &dyn Directory,
    indexes: HashSet<u64>,
) -> Result<HashMap<u64, ContentDigest>> {
    let visitor = DigestVisitor { indexes, digests: Mutex::default() };
    if !visitor.indexes.is_empty() {
        let limiter = walker.limiter.with_zero_counts();
        // This thread may own the reservation of an outer archive's decoder, so it must not wait for memory.
        let mut digest_walker = Walker::new(walker.config, &limiter, walker.resources.fork_for_nested_decoder());
        digest_walker.parallel_reads = walker.parallel_reads;
        directory.visit_members(&digest_walker, &|_| {}, &visitor)?;
    }
    Ok(visitor.digests.into_inner())
}

struct DigestVisitor {
    indexes: HashSet<u64>,
    digests: Mutex<HashMap<u64, ContentDigest>>,
}

impl Visitor for DigestVisitor {
    fn is_selected(&self, member: &Member) -> bool {
        self.indexes.contains(&member.index)
    }

    fn select_action(&self, member: &Member) -> Result<MemberAction> {
        Ok(if self.is_selected(member) { MemberAction::Read(None) } else { MemberAction::Skip })
    }

    fn read_member(&self, member: &Member, body: MemberBody<'_>) -> Result<()> {
        let mut writer = DigestWriter(Sha256::new());
        match io::copy(body.reader, &mut writer).map_err(Error::from) {
            Ok(_) => {
                self.digests.lock().insert(member.index, writer.0.finalize().into());
                Ok(())
            }
            // A member without a digest is treated as distinct, and its error is reported under its own path during
            // expansion.
            Err(error) if is_member_scoped(&error) => Ok(()),
            Err(error) => Err(error),
        }
    }

    fn warn(&self, _message: &str) {}
}

struct DigestWriter(Sha256);

impl Write for DigestWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::sync::Arc;

    use super::*;
    use crate::codec::UnlimitedResources;
    use crate::format::ReadConfig;
    use crate::walker::directory::RenameFn;
    use crate::walker::limits::OutputLimiter;
    use crate::walker::source::MemorySource;

    /// A directory whose members all differ in size, so that none is decoded. It counts the calls of `get_member`.
    struct CountingDirectory {
        paths: Vec<String>,
        lookup_count: Cell<usize>,
    }

    impl Directory for CountingDirectory {
        fn label(&self) -> &'static str {
            "test"
        }

        fn member_count(&self) -> usize {
            self.paths.len()
        }

        fn get_member(&self, index: usize) -> Member {
            self.lookup_count.update(|count| count + 1);
            Member::new(index as u64, &self.paths[index], MemberKind::File, Some(index as u64), None)
        }

        fn get_listing_position(&self, index: usize) -> u64 {
            index as u64
        }

        fn warnings(&self) -> &[String] {
            &[]
        }

        fn visit_members(&self, _: &Walker<'_>, _: &RenameFn<'_>, _: &dyn Visitor) -> Result<()> {
            unreachable!("members of different sizes need no digests")
        }
    }

    #[test]
    fn names_that_occupy_the_numbers_cost_a_linear_number_of_lookups() {
        let duplicates = std::iter::repeat_n("a.csv".to_owned(), 3000);
        let numbered_paths = (2..3000).flat_map(|number| [format!("a~{number}.csv"), format!("a~{number}.csv")]);
        let twice_numbered_paths = (2..3000).map(|number| format!("a~{number}~2.csv"));
        let paths = duplicates.chain(numbered_paths).chain(twice_numbered_paths).collect();
        let directory = CountingDirectory { paths, lookup_count: Cell::new(0) };
        let config = ReadConfig::default();
        let limiter = OutputLimiter::new(Arc::new(MemorySource([])), &config, 0);
        let walker = Walker::new(&config, &limiter, Box::new(UnlimitedResources { thread_count: 1 }));

        let renames = find_duplicates(&walker, &directory, |_| Ok(())).unwrap();
        assert!(directory.lookup_count.get() <= 4 * directory.member_count(), "{:?}", directory.lookup_count);
        let mut distinct_paths = HashSet::new();
        for index in 0..directory.member_count() {
            let mut member = directory.get_member(index);
            renames.apply_to(&mut member);
            assert!(distinct_paths.insert(member.path), "member {index} has the path of an earlier member");
        }
    }
}
