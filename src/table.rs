//! A slab that gives its memory back after a burst.
//!
//! A plain slab can shrink only down to its last entry, so one task that outlives a burst would
//! keep the room for all. Here the first entries share one slab, which stays, and the others lie
//! in pages that are freed as they empty.

use std::ops::{Index, IndexMut};

use slab::Slab;

const FIRST: usize = 4096;
const PAGE: usize = 512;

pub(crate) struct Table<T> {
    first: Slab<T>,
    overflow: Option<Box<Overflow<T>>>,
}

struct Overflow<T> {
    pages: Vec<Slab<T>>,
    /// The numbers of the pages that are not full.
    with_room: Vec<usize>,
    len: usize,
}

impl<T> Table<T> {
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.first.len() + self.overflow.as_ref().map_or(0, |overflow| overflow.len)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Returns the key of `value`.
    #[inline]
    pub(crate) fn insert(&mut self, value: T) -> usize {
        if self.first.len() < FIRST {
            return self.first.insert(value);
        }
        let new = || {
            Box::new(Overflow {
                pages: Vec::new(),
                with_room: Vec::new(),
                len: 0,
            })
        };
        FIRST + self.overflow.get_or_insert_with(new).insert(value)
    }

    #[inline]
    pub(crate) fn remove(&mut self, key: usize) -> Option<T> {
        match key.checked_sub(FIRST) {
            None => self.first.try_remove(key),
            Some(key) => self.overflow.as_mut()?.remove(key),
        }
    }

    #[inline]
    pub(crate) fn get(&self, key: usize) -> Option<&T> {
        self.first.get(key).or_else(|| {
            let key = key.checked_sub(FIRST)?;
            let page = self.overflow.as_ref()?.pages.get(key / PAGE)?;
            page.get(key % PAGE)
        })
    }

    #[inline]
    pub(crate) fn get_mut(&mut self, key: usize) -> Option<&mut T> {
        self.first.get_mut(key).or_else(|| {
            let key = key.checked_sub(FIRST)?;
            let page = self.overflow.as_mut()?.pages.get_mut(key / PAGE)?;
            page.get_mut(key % PAGE)
        })
    }

    pub(crate) fn values(&self) -> impl Iterator<Item = &T> {
        let pages = self.overflow.iter().flat_map(|overflow| &overflow.pages);
        let slabs = [&self.first].into_iter().chain(pages);
        slabs.flatten().map(|(_, value)| value)
    }

    pub(crate) fn into_values(self) -> impl Iterator<Item = T> {
        let pages = self
            .overflow
            .into_iter()
            .flat_map(|overflow| overflow.pages);
        let slabs = [self.first].into_iter().chain(pages);
        slabs.flatten().map(|(_, value)| value)
    }
}

impl<T> Overflow<T> {
    fn insert(&mut self, value: T) -> usize {
        let number = self.with_room.pop().unwrap_or_else(|| {
            self.pages.push(Slab::new());
            self.pages.len() - 1
        });
        let page = &mut self.pages[number];
        page.reserve_exact(PAGE - page.len());
        let slot = page.insert(value);
        if page.len() < PAGE {
            self.with_room.push(number);
        }
        self.len += 1;
        number * PAGE + slot
    }

    fn remove(&mut self, key: usize) -> Option<T> {
        let page = self.pages.get_mut(key / PAGE)?;
        let value = page.try_remove(key % PAGE)?;
        self.len -= 1;
        if page.len() == PAGE - 1 {
            self.with_room.push(key / PAGE);
        } else if page.is_empty() {
            *page = Slab::new();
        }
        Some(value)
    }
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self {
            first: Slab::new(),
            overflow: None,
        }
    }
}

impl<T> Index<usize> for Table<T> {
    type Output = T;

    #[inline]
    fn index(&self, key: usize) -> &T {
        self.get(key).expect("the key is in use")
    }
}

impl<T> IndexMut<usize> for Table<T> {
    #[inline]
    fn index_mut(&mut self, key: usize) -> &mut T {
        self.get_mut(key).expect("the key is in use")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn entries_keep_their_keys_while_the_pages_around_them_are_freed_and_used_again() {
        let mut table = Table::default();
        let keys: Vec<_> = (0..FIRST + 20 * PAGE).map(|n| table.insert(n)).collect();
        let (&straggler, burst) = keys.split_last().unwrap();
        for (n, &key) in burst.iter().enumerate() {
            assert_eq!((table.remove(key), table.remove(key)), (Some(n), None));
        }
        let pages = |table: &Table<_>| {
            let pages = &table.overflow.as_ref().unwrap().pages;
            let allocated = pages.iter().filter(|page| page.capacity() > 0);
            (allocated.count(), pages.len())
        };
        assert_eq!((table.len(), pages(&table)), (1, (1, 20)));

        let again: Vec<_> = (0..burst.len()).map(|n| table.insert(n)).collect();
        assert!(again.iter().enumerate().all(|(n, &key)| table[key] == n));
        assert_eq!((table[straggler], pages(&table)), (burst.len(), (20, 20)));
        assert_eq!(table.into_values().count(), keys.len());
    }
}
