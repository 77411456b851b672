//! The list of pieces that make up one version of a file.
//!
//! The list is cut into pages, which versions share. So a copy is cheap, and an edit stores only the pages it changed.
//! A page holds the ranges that it lists.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use super::files::{ContentFiles, Hold};
use crate::change::Content;
use crate::change::content::checksum::damage;
use crate::change::content::ranges::{
    FileId, List, Piece, Place, Ranges, checksum_of, data_blocks, read_pieces, whole_blocks, with_starts,
};

/// The most pieces in a page.
const PAGE: usize = 32;
/// The most pieces that a [`Content`] lists itself.
const INLINE_PIECES: usize = 4;

struct Page {
    files: Arc<ContentFiles>,
    pieces: Box<[Piece]>,
    /// Where the page itself is stored.
    saved: OnceLock<Box<Hold>>,
    is_kept: AtomicBool,
}

impl Page {
    fn new(files: &Arc<ContentFiles>, pieces: &[Piece]) -> Arc<Self> {
        files.acquire(pieces.iter().copied());
        Arc::new(Self { files: files.clone(), pieces: pieces.into(), saved: OnceLock::new(), is_kept: false.into() })
    }

    /// Makes pages of about equal length.
    fn several(files: &Arc<ContentFiles>, pieces: &[Piece]) -> Vec<Arc<Self>> {
        let length = pieces.len().div_ceil(pieces.len().div_ceil(PAGE).max(1));
        pieces.chunks(length.max(1)).map(|pieces| Self::new(files, pieces)).collect()
    }

    fn length(&self) -> u64 {
        self.pieces.iter().map(|piece| piece.length).sum()
    }

    fn save(&self) -> io::Result<Piece> {
        if let Some(saved) = self.saved.get() {
            return Ok(saved.piece());
        }
        let saved = save_list(&self.files, &self.pieces)?;
        Ok(self.saved.get_or_init(|| Box::new(saved)).piece())
    }
}

impl Drop for Page {
    fn drop(&mut self) {
        self.pieces.iter().filter_map(Piece::stored).for_each(|(file, range)| self.files.release(file, range));
    }
}

fn save_list(files: &Arc<ContentFiles>, pieces: &[Piece]) -> io::Result<Hold> {
    files.pack(&postcard::to_stdvec(pieces).map_err(io::Error::other)?)
}

#[derive(Clone)]
pub struct PieceMap {
    /// The content file that takes a write if it can. It is dropped first, so that an unused file is removed without
    /// being punched.
    pub home: Option<Arc<Hold>>,
    pub files: Arc<ContentFiles>,
    /// Each with its start.
    pages: Vec<(u64, Arc<Page>)>,
    size: u64,
}

impl PieceMap {
    pub fn new(files: &Arc<ContentFiles>, home: Option<Hold>, pieces: &[Piece]) -> Self {
        Self::of_pages(files, home, Page::several(files, pieces))
    }

    fn of_pages(files: &Arc<ContentFiles>, home: Option<Hold>, pages: Vec<Arc<Page>>) -> Self {
        let mut size = 0;
        let pages = pages.into_iter().map(|page| {
            let start = size;
            size += page.length();
            (start, page)
        });
        Self { home: home.map(Arc::new), files: files.clone(), pages: pages.collect(), size }
    }

    /// Reads the map of `content`, which must have `size` bytes.
    pub fn load(files: &Arc<ContentFiles>, content: &Content, size: u64) -> io::Result<Self> {
        let mut pages = Vec::new();
        for (place, pieces) in content.pages(&files.dir)?.into_iter().filter(|(_, pieces)| !pieces.is_empty()) {
            let Some((file, range)) = place.and_then(|place| place.stored()) else {
                pages.extend(Page::several(files, &pieces));
                continue;
            };
            let page = Page::new(files, &pieces);
            page.saved.get_or_init(|| Box::new(files.hold(file, range)));
            pages.push(page);
        }
        let map = Self::of_pages(files, home_of(content).map(|home| files.hold_file(home)), pages);
        if map.size == size { Ok(map) } else { Err(damage()) }
    }

    /// A map of `pieces`, with no home, that shares what pages it can with this one.
    pub fn rearranged(&self, mut pieces: &[Piece]) -> Self {
        let by_first: HashMap<_, _> = self.pages.iter().map(|(_, page)| (page.pieces[0], page)).collect();
        let (mut pages, mut loose) = (Vec::<Arc<Page>>::new(), Vec::new());
        while let Some((first, rest)) = pieces.split_first() {
            // The last page is listed anew if it has room, or each append would add a page.
            let has_room = |page: &Page| page.pieces.len() < pieces.len() && pieces.len() <= PAGE;
            match by_first.get(first).filter(|page| pieces.starts_with(&page.pieces) && !has_room(page)) {
                Some(&page) if loose.is_empty() || loose.len() + page.pieces.len() > PAGE => {
                    pages.extend(Page::several(&self.files, &std::mem::take(&mut loose)));
                    pages.push(page.clone());
                    pieces = &pieces[page.pieces.len()..];
                }
                _ => {
                    loose.push(*first);
                    pieces = rest;
                }
            }
        }
        pages.extend(Page::several(&self.files, &loose));
        Self::of_pages(&self.files, None, pages)
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    /// The index of the page that has `offset`, or of the last one.
    fn page_at(&self, offset: u64) -> usize {
        self.pages.partition_point(|(start, _)| *start <= offset).saturating_sub(1)
    }

    /// The pieces in `range`, clipped to it, each with its start.
    pub fn pieces(&self, range: Range<u64>) -> impl Iterator<Item = (u64, Piece)> {
        let pages = self.pages[self.page_at(range.start)..].iter().take_while(move |(start, _)| *start < range.end);
        let pieces = pages.flat_map(|(start, page)| with_starts(*start, &page.pieces));
        pieces.filter_map(move |(start, piece)| piece.clipped(start, &range))
    }

    pub fn all_pieces(&self) -> impl Iterator<Item = Piece> {
        self.pages.iter().flat_map(|(_, page)| page.pieces.iter().copied())
    }

    pub fn has_holes(&self) -> bool {
        self.all_pieces().any(|piece| piece.place.is_none())
    }

    /// Whether no other map has the page that `offset` is in.
    pub fn owns_page_at(&mut self, offset: u64) -> bool {
        let index = self.page_at(offset);
        self.pages.get_mut(index).is_some_and(|(_, page)| Arc::get_mut(page).is_some())
    }

    /// Puts `new` in the place of `range`. The two have the same length, unless `range` reaches the end.
    pub fn replace(&mut self, range: Range<u64>, new: impl IntoIterator<Item = Piece>) {
        // The pieces on both sides are included, since the new ones may continue them.
        let (first, last) = (self.page_at(range.start.saturating_sub(1)), self.page_at(range.end));
        let mut start = self.pages.get(first).map_or(0, |(start, _)| *start);
        let end = self.pages.get(last + 1).map_or(self.size, |(start, _)| *start);
        let part = |range| self.pieces(range).map(|(_, piece)| piece);
        let mut pieces = Vec::new();
        part(start..range.start).chain(new).chain(part(range.end..end)).for_each(|piece| piece.append_to(&mut pieces));
        let pages = Vec::from_iter(Page::several(&self.files, &pieces).into_iter().map(|page| {
            let length = page.length();
            start += length;
            (start - length, page)
        }));
        if end == self.size {
            self.size = start;
        }
        self.pages.splice(first..(last + 1).min(self.pages.len()), pages);
    }

    pub fn read(&self, range: Range<u64>) -> io::Result<Vec<u8>> {
        read_pieces(self.pieces(range), |file| self.files.readable(file))
    }

    /// What the blocks in `range` add to the checksum.
    pub fn checksum(&self, range: Range<u64>) -> io::Result<u64> {
        checksum_of(data_blocks(self.pieces(range), self.size), |range| self.read(range))
    }

    /// The blocks that may differ from those of `old`. `None` if no data is in the same place in both.
    pub fn changes_since(&self, old: &Self) -> Option<Vec<Range<u64>>> {
        let (mut changed, mut shares_data) = (Vec::new(), false);
        for (start, page) in &self.pages {
            if old.pages.get(old.page_at(*start)).is_some_and(|(was, same)| was == start && Arc::ptr_eq(same, page)) {
                shares_data = shares_data || page.pieces.iter().any(|piece| piece.place.is_some());
                continue;
            }
            for (start, piece) in with_starts(*start, &page.pieces) {
                for (at, was) in old.pieces(start..start + piece.length) {
                    let range = at..at + was.length;
                    if piece.clipped(start, &range) == Some((at, was)) {
                        shares_data |= was.place.is_some();
                    } else {
                        changed.push(range);
                    }
                }
            }
        }
        let (shorter, longer) = (self.size.min(old.size), self.size.max(old.size));
        changed.extend((shorter < longer).then_some(shorter..longer));
        shares_data.then(|| whole_blocks(changed, longer))
    }

    /// Describes the map for a change set. A long list is stored in the pack, and its index must be held.
    pub fn describe(&self, checksum: u64) -> io::Result<(Content, Option<Hold>)> {
        let (first, home) = (Vec::from_iter(self.all_pieces().take(INLINE_PIECES + 1)), self.home_id());
        if let [Piece { length, place: Some(Place { file, offset }) }] = first[..]
            && (matches!(file, FileId::Pack(_)) || (home, offset) == (Some(file), 0))
        {
            return Ok((Content::Range { file: file.name(), offset, length, checksum }, None));
        }
        let (mut saved, mut index) = (Vec::new(), None);
        let list = if first.len() <= INLINE_PIECES {
            List::Inline(first)
        } else {
            saved = self.pages.iter().map(|(_, page)| page.save()).collect::<io::Result<_>>()?;
            let place = index.insert(save_list(&self.files, &saved)?).piece();
            saved.push(place);
            List::Indexed(place)
        };
        let mut needed = BTreeSet::from_iter(home);
        needed.extend(self.all_pieces().chain(saved).filter_map(|piece| Some(piece.place?.file)));
        let files = needed.into_iter().map(FileId::name).collect();
        Ok((Content::Ranges(Arc::new(Ranges { size: self.size, checksum, files, home, list })), index))
    }

    pub fn home_id(&self) -> Option<FileId> {
        self.home.as_ref().map(|home| home.file)
    }

    /// Holds all that the map needs, for good.
    pub fn keep(&self) {
        for (_, page) in &self.pages {
            if !page.is_kept.swap(true, Relaxed) {
                self.files.acquire(page.pieces.iter().copied());
            }
        }
        // A page can be stored after it was first kept.
        self.files.acquire(self.pages.iter().filter_map(|(_, page)| Some(page.saved.get()?.piece())));
        self.files.acquire(self.home.as_ref().map(|home| home.piece()));
    }
}

/// The content file that takes later writes to `content`. A file of format 1 takes none, since its length is its size.
pub fn home_of(content: &Content) -> Option<FileId> {
    match content {
        Content::Range { file, offset: 0, .. } => FileId::named(file).filter(|id| matches!(id, FileId::Home(_))),
        Content::Ranges(ranges) => ranges.home,
        _ => None,
    }
}
