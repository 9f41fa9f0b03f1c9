//! Classifies an existing object for a writer that needs its key. It is a pure function of two provenance records.
//!
//! The result is independent of the order of writes, provided that each write is conditional on the object that was
//! classified. An ETag identifies content and not the writer, so the engine also serializes writes to one key within
//! a run, and holds the source's lease while it replaces objects.

use std::cmp::Ordering;

use crate::provenance::Provenance;

/// The relation of an existing object to a new output.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ownership {
    /// The object is this output.
    SameOutput,
    /// The object is from a later member with the same name, and is kept.
    LaterMember,
    /// The object is from an earlier member with the same name, and is replaced.
    EarlierMember,
    /// The object is from this source, in another version or with other options. The writer replaces it only after
    /// reading its metadata and then verifying that the writer's source version is current, so a slow run never
    /// overwrites the output of a newer version.
    Outdated,
    /// The object is from another member of this archive or of this job. No option replaces it, because one of the
    /// two members would be lost.
    Collision,
    /// The object is from another writer. Only `--overwrite` replaces it.
    Foreign,
}

pub(crate) fn classify_existing_object(existing: Option<&Provenance>, output: &Provenance) -> Ownership {
    let Some(existing) = existing else { return Ownership::Foreign };
    if !existing.origin.is_same_source(&output.origin) {
        return if existing.job_id == output.job_id { Ownership::Collision } else { Ownership::Foreign };
    }
    if !existing.origin.matches(&output.origin) {
        return Ownership::Outdated;
    }
    if existing.member != output.member {
        return Ownership::Collision;
    }
    match existing.rank.cmp(&output.rank) {
        Ordering::Equal => Ownership::SameOutput,
        Ordering::Greater => Ownership::LaterMember,
        Ordering::Less => Ownership::EarlierMember,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::provenance::{Fingerprint, Origin, OutputRank};

    #[test]
    fn ownership_is_classified_by_the_differing_provenance_field() {
        let with_index =
            |member_index| Provenance { rank: OutputRank { member_index, output_index: 0 }, ..Provenance::default() };
        let output = with_index(5);
        let other = Fingerprint(9);
        let other_source = Provenance { origin: Origin { source: other, ..output.origin }, ..output };
        let cases = [
            (None, Ownership::Foreign),
            (Some(output), Ownership::SameOutput),
            (Some(Provenance { job_id: other, ..output }), Ownership::SameOutput),
            (Some(with_index(6)), Ownership::LaterMember),
            (Some(with_index(4)), Ownership::EarlierMember),
            (Some(Provenance { member: other, ..output }), Ownership::Collision),
            (Some(Provenance { origin: Origin { version: other, ..output.origin }, ..output }), Ownership::Outdated),
            (Some(Provenance { origin: Origin { options: other, ..output.origin }, ..output }), Ownership::Outdated),
            (Some(other_source), Ownership::Collision),
            (Some(Provenance { job_id: other, ..other_source }), Ownership::Foreign),
        ];
        for (existing, expected) in cases {
            assert_eq!(classify_existing_object(existing.as_ref(), &output), expected, "{existing:?}");
        }
    }
}
