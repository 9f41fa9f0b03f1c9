//! A list that stores its records serialized, to minimize the memory overhead per record for millions of names.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// Records are appended to blocks of this length. A block is never reallocated, so growth causes no spike in memory.
const BLOCK_LEN: usize = 256 << 10;

#[derive(Clone, Copy)]
struct RecordLocation {
    block_index: u32,
    offset: u32,
}

/// An append-only list of records of one type. A record that is read back may borrow strings from the list.
#[derive(Default)]
pub struct PackedList {
    blocks: Vec<Vec<u8>>,
    locations: Vec<RecordLocation>,
    serialize_buffer: Vec<u8>,
    /// The total capacity in bytes of all blocks except the last.
    full_block_bytes: u64,
}

impl PackedList {
    /// Appends `record`.
    pub fn push(&mut self, record: &impl Serialize) {
        self.serialize_buffer.clear();
        postcard::to_io(record, &mut self.serialize_buffer).expect("serializing into a Vec cannot fail");
        let record_len = self.serialize_buffer.len();
        match self.blocks.last_mut() {
            // The first block grows on demand, because most lists are short.
            None => self.blocks.push(Vec::new()),
            Some(block) if block.len() + record_len > BLOCK_LEN => {
                block.shrink_to_fit();
                self.full_block_bytes += block.capacity() as u64;
                self.blocks.push(Vec::with_capacity(BLOCK_LEN.max(record_len)));
            }
            Some(_) => {}
        }
        let block_index = self.blocks.len() - 1;
        let block = &mut self.blocks[block_index];
        self.locations.push(RecordLocation { block_index: block_index as u32, offset: block.len() as u32 });
        block.extend_from_slice(&self.serialize_buffer);
    }

    /// Returns the number of records.
    #[inline]
    pub fn len(&self) -> usize {
        self.locations.len()
    }

    /// Returns whether the list has no records.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.locations.is_empty()
    }

    /// Returns the number of bytes that the records and their locations occupy.
    #[inline]
    pub fn memory_size(&self) -> u64 {
        let last_block_len = self.blocks.last().map_or(0, Vec::len);
        self.full_block_bytes + (last_block_len + self.locations.capacity() * size_of::<RecordLocation>()) as u64
    }

    /// Returns the record at `index`. `T` is the type that was pushed, or consists of its leading fields.
    pub fn get<'a, T: Deserialize<'a>>(&'a self, index: usize) -> T {
        deserialize_record(&self.blocks, self.locations[index])
    }

    /// Returns the records in order.
    pub fn iter<'a, T: Deserialize<'a>>(&'a self) -> impl Iterator<Item = T> {
        self.locations.iter().map(|location| deserialize_record(&self.blocks, *location))
    }

    /// Sorts the records by their first field, whose type is `K`. Equal records stay in insertion order.
    pub fn sort_by_first_field<K: DeserializeOwned + Ord>(&mut self) {
        let blocks = &self.blocks;
        self.locations.sort_unstable_by_key(|location| {
            (deserialize_record::<K>(blocks, *location), location.block_index, location.offset)
        });
    }
}

fn deserialize_record<'a, T: Deserialize<'a>>(blocks: &'a [Vec<u8>], location: RecordLocation) -> T {
    let bytes = &blocks[location.block_index as usize][location.offset as usize..];
    postcard::from_bytes(bytes).expect("a record is read with the type that it was pushed with")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sort_by_first_field_is_stable_across_blocks() {
        let mut expected: Vec<(u64, String)> = (0..40_000).map(|n| (n * 7919 % 100, format!("name {n}"))).collect();
        expected.push((50, "x".repeat(2 * BLOCK_LEN)));
        let mut list = PackedList::default();
        for record in &expected {
            list.push(record);
        }
        list.sort_by_first_field::<u64>();
        expected.sort_by_key(|record| record.0);
        assert_eq!(list.iter::<(u64, String)>().collect::<Vec<_>>(), expected);
    }
}
