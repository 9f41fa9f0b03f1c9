//! Opens a 7z, and divides its blocks into groups that can be read in parallel.

use std::io;
use std::ops::Range;

use s3unpack_core::Result;

use super::block::{BlockReader, EntryConsumerFn};
use super::catalog::{Catalog, SevenZEntry};
use super::header::{MEMORY_PER_HEADER_BYTE, read_stored_header, wrap_encoded_header};
use super::input::{ErrorCapturingSource, SequentialInput};
use crate::codec::Resources;
use crate::error::map_to_password_error;
use crate::format::config::{ReadConfig, ReserveMemoryFn};
use crate::io::RandomAccess;

/// The maximum output length of a group of small blocks, which share one ranged read.
const MAX_GROUP_OUTPUT_LEN: u64 = 8 << 20;
const MAX_GROUP_BLOCK_COUNT: usize = 1024;

/// A 7z whose header has been read.
pub struct Archive {
    catalog: Catalog,
    /// Consecutive ranges of block indexes.
    block_groups: Vec<Range<usize>>,
}

impl Archive {
    /// Reads the header of `source`. `reserve_memory` is called before each allocation whose size the header declares.
    pub fn open(
        source: &dyn RandomAccess,
        config: &ReadConfig,
        resources: &dyn Resources,
        reserve_memory: &mut ReserveMemoryFn<'_>,
    ) -> Result<Self> {
        let stored_header = read_stored_header(source, reserve_memory)?;
        let Some(wrapper_header) = wrap_encoded_header(&stored_header) else {
            return Self::from_header(stored_header, source, config, reserve_memory);
        };
        drop(stored_header);
        let wrapper_config = ReadConfig { max_members: 1, ..config.clone() };
        let wrapper = Self::from_header(wrapper_header, source, &wrapper_config, reserve_memory)?;
        let mut decoded_header = Vec::new();
        let result = wrapper.read_block_group(0, source, resources, &|_| true, &mut |index, reader| {
            reserve_memory(wrapper.entries()[index].size.saturating_mul(MEMORY_PER_HEADER_BYTE))?;
            reader.read_to_end(&mut decoded_header)?;
            Ok(())
        });
        result.map_err(|error| error.with_context("the 7z header"))?;
        // An encrypted header need not have a checksum, so an incorrect password may be detected only by the parser.
        let is_encrypted = wrapper.catalog.header.is_file_encrypted(0);
        Self::from_header(decoded_header, source, config, reserve_memory)
            .map_err(|error| if is_encrypted { map_to_password_error(error) } else { error })
    }

    fn from_header(
        decoded_header: Vec<u8>,
        source: &dyn RandomAccess,
        config: &ReadConfig,
        reserve_memory: &mut ReserveMemoryFn<'_>,
    ) -> Result<Self> {
        let catalog = Catalog::parse(decoded_header, source.size(), config, reserve_memory)?;
        Ok(Self { block_groups: group_blocks(&catalog.header.blocks), catalog })
    }

    /// Returns all entries in archive order.
    pub fn entries(&self) -> &[SevenZEntry] {
        &self.catalog.entries
    }

    /// Returns the number of block groups, which is at least 1.
    pub fn block_group_count(&self) -> usize {
        self.block_groups.len()
    }

    /// Calls `consume_entry` for each entry of one group whose index satisfies `is_requested`.
    ///
    /// Each entry belongs to exactly one group, and entries without data belong to group 0. For an entry that cannot be
    /// decoded, `consume_entry` receives a failing reader. An error of `consume_entry` or of `source` is returned
    /// immediately.
    pub fn read_block_group(
        &self,
        group_index: usize,
        source: &dyn RandomAccess,
        resources: &dyn Resources,
        is_requested: &dyn Fn(usize) -> bool,
        consume_entry: &mut EntryConsumerFn<'_>,
    ) -> Result<()> {
        let catalog = &self.catalog;
        if group_index == 0 {
            for index in (0..catalog.entries.len()).filter(|&index| !catalog.has_data(index) && is_requested(index)) {
                consume_entry(index, &mut io::empty())?;
            }
        }
        let has_requested_entry = |&block_index: &usize| catalog.iter_block_entries(block_index).any(is_requested);
        let block_indexes: Vec<_> = self.block_groups[group_index].clone().filter(has_requested_entry).collect();
        let Some(&last_block_index) = block_indexes.last() else { return Ok(()) };
        let source = ErrorCapturingSource::new(source);
        let mut input = SequentialInput::new(&source, catalog.get_packed_range(last_block_index).end);
        for block_index in block_indexes {
            let block_reader = BlockReader::new(catalog, block_index, &source, is_requested, consume_entry);
            block_reader.read_entries(&mut input, resources)?;
        }
        Ok(())
    }
}

fn group_blocks(blocks: &[sevenz_rust2::Block]) -> Vec<Range<usize>> {
    let mut groups = Vec::new();
    let mut group_start = 0;
    let mut group_output_len = 0_u64;
    for (index, block) in blocks.iter().enumerate() {
        group_output_len = group_output_len.saturating_add(block.get_unpack_size());
        let is_group_full = group_output_len > MAX_GROUP_OUTPUT_LEN || index - group_start == MAX_GROUP_BLOCK_COUNT;
        if index > group_start && is_group_full {
            groups.push(group_start..index);
            group_start = index;
            group_output_len = block.get_unpack_size();
        }
    }
    groups.push(group_start..blocks.len());
    groups
}
