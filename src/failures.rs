//! A bounded list of errors. One event can have thousands of records that all fail.

use s3unpack_core::Error;

use crate::text::truncate_hint;

const DEFAULT_MAX_LEN: usize = 10;

/// Counts every error, and stores the `max_len` errors with the lowest sort keys.
#[derive(Clone, Debug)]
pub(crate) struct FailureList {
    entries: Vec<(usize, Error)>,
    max_len: usize,
    omitted_count: usize,
}

impl Default for FailureList {
    fn default() -> Self {
        Self { entries: Vec::new(), max_len: DEFAULT_MAX_LEN, omitted_count: 0 }
    }
}

impl FailureList {
    /// Adds `error` with the sort key 0.
    pub fn push(&mut self, error: Error) {
        self.insert(0, error);
    }

    /// Adds `error` after the errors whose key is at most `sort_key`, so that the order of the list does not depend on
    /// the order in which concurrent jobs fail.
    pub fn insert(&mut self, sort_key: usize, error: Error) {
        let index = self.entries.partition_point(|(existing_key, _)| *existing_key <= sort_key);
        self.entries.insert(index, (sort_key, truncate_hint(error)));
        self.set_max_len(self.max_len);
    }

    /// Keeps at most `max_len` errors, now and after later insertions.
    pub fn set_max_len(&mut self, max_len: usize) {
        self.max_len = max_len;
        self.omitted_count += self.entries.len().saturating_sub(max_len);
        self.entries.truncate(max_len);
        self.entries.shrink_to(max_len);
    }

    /// Counts `count` errors that an earlier invocation omitted.
    pub fn add_omitted_count(&mut self, count: usize) {
        self.omitted_count = self.omitted_count.saturating_add(count);
    }

    pub fn iter(&self) -> impl Iterator<Item = &Error> {
        self.entries.iter().map(|(_, error)| error)
    }

    /// Returns the number of errors that were counted and not kept.
    pub fn omitted_count(&self) -> usize {
        self.omitted_count
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty() && self.omitted_count == 0
    }
}

impl Extend<Error> for FailureList {
    fn extend<I: IntoIterator<Item = Error>>(&mut self, errors: I) {
        errors.into_iter().for_each(|error| self.push(error));
    }
}

impl From<Error> for FailureList {
    fn from(error: Error) -> Self {
        let mut list = Self::default();
        list.push(error);
        list
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn full_list_keeps_the_lowest_sort_keys_and_counts_the_others() {
        let mut list = FailureList::default();
        list.set_max_len(2);
        for sort_key in [3, 1, 4, 2] {
            list.insert(sort_key, Error::corrupt(sort_key));
        }
        assert_eq!(list.iter().map(Error::to_string).collect::<Vec<_>>(), ["1", "2"]);
        assert_eq!(list.omitted_count(), 2);
    }
}
