//! A file's ETag and user metadata. Both formats are persistent and must not change.
//!
//! The user metadata is one extended attribute. Its first line has the file's size, mtime and CRC-32 at the time of
//! writing, and each further line is `name=value`. It is valid only while the size and mtime still match, so a file
//! that the user has edited no longer counts as an output.

use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::time::SystemTime;

use rustix::fs::XattrFlags;
use rustix::io::Errno;

use crate::backend::{Attributes, ObjectInfo};

const XATTR_NAME: &str = "user.s3unpack";
/// Twice S3's limit for user metadata.
const MAX_XATTR_SIZE: usize = 4096;

pub(super) fn format_etag(metadata: &Metadata) -> String {
    format!("{:x}-{}", metadata.ino(), format_size_and_mtime(metadata))
}

/// Formats the file's fingerprint for the extended attribute. It omits the inode, which `cp -a` does not preserve.
fn format_size_and_mtime(metadata: &Metadata) -> String {
    format!("{:x}-{:x}.{:x}", metadata.len(), metadata.mtime(), metadata.mtime_nsec())
}

/// Returns the fields that need no extended attribute.
pub(super) fn build_object_info(metadata: &Metadata) -> ObjectInfo {
    ObjectInfo {
        size: Some(metadata.len()),
        etag: format_etag(metadata),
        revision: Some(format!("{}.{:09}", metadata.ctime(), metadata.ctime_nsec())),
        modified: metadata.modified().ok(),
        ..ObjectInfo::default()
    }
}

/// Returns [`build_object_info`] with the CRC-32 and user metadata, if the file's attribute is still valid.
pub(super) fn read_object_info(file: &File, metadata: &Metadata) -> ObjectInfo {
    let mut info = build_object_info(metadata);
    let value = read_xattr(file).unwrap_or_default();
    let mut lines = value.lines();
    if let Some((size_and_mtime, crc32)) = lines.next().and_then(|line| line.split_once(' '))
        && size_and_mtime == format_size_and_mtime(metadata)
    {
        info.crc32 = u32::from_str_radix(crc32, 16).ok();
        let entries = lines.filter_map(|line| line.split_once('='));
        info.metadata = entries.map(|(name, value)| (name.into(), value.into())).collect();
    }
    info
}

/// Encodes user metadata as the attribute's lines after the first, each preceded by its newline.
pub(super) fn encode_user_metadata(attributes: &Attributes) -> String {
    attributes.metadata.iter().flat_map(|(name, value)| ["\n", name, "=", value]).collect()
}

/// Returns the encoded user metadata of a staged or complete file.
pub(super) fn read_user_metadata(file: &File) -> String {
    let value = read_xattr(file).unwrap_or_default();
    value[value.find('\n').unwrap_or(value.len())..].to_owned()
}

/// Sets the mtime and the attribute of a file whose content is complete, and returns its ETag.
pub(super) fn finalize_metadata(file: &File, crc32: u32, user_metadata: &str) -> io::Result<String> {
    // The kernel's mtime advances in ticks of milliseconds, within which a new file can reuse a deleted file's inode
    // and would then have the same ETag.
    _ = file.set_modified(SystemTime::now());
    let metadata = file.metadata()?;
    write_xattr(file, &format!("{} {crc32:x}{user_metadata}", format_size_and_mtime(&metadata)))?;
    Ok(format_etag(&metadata))
}

pub(super) fn write_xattr(file: &File, value: &str) -> io::Result<()> {
    match rustix::fs::fsetxattr(file, XATTR_NAME, value.as_bytes(), XattrFlags::empty()) {
        Err(errno @ (Errno::NOSPC | Errno::DQUOT | Errno::IO)) => Err(errno.into()),
        // File systems without extended attributes return a variety of errors. The file is valid without the attribute.
        _ => Ok(()),
    }
}

fn read_xattr(file: &File) -> Option<String> {
    let mut buffer = [0; MAX_XATTR_SIZE];
    let size = rustix::fs::fgetxattr(file, XATTR_NAME, &mut buffer).ok()?;
    str::from_utf8(&buffer[..size]).ok().map(Into::into)
}
