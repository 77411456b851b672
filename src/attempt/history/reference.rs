//! The ways to name an attempt in the history: `NAME`, `NAME~N` and `@N`.

use crate::error::{Error, Result};
use crate::store::Name;

pub enum Reference {
    Name(Name),
    /// The trash's entry of that name with so many newer ones.
    Trashed(Name, usize),
    Commit(u64),
}

impl Reference {
    pub fn parse(text: &str) -> Result<Self> {
        let wrong = || {
            Error::usage(format!("{text:?} does not name an attempt"))
                .with_hint("give NAME, NAME~N or @N, as `overlay-run log --all` shows it; N counts from 1")
        };
        if let Some(id) = text.strip_prefix('@') {
            return id.parse().map(Self::Commit).map_err(|_| wrong());
        }
        let Some((name, number)) = text.split_once('~') else { return Name::new(text).map(Self::Name) };
        let newer = number.parse::<usize>().ok().and_then(|number| number.checked_sub(1)).ok_or_else(wrong)?;
        Ok(Self::Trashed(Name::new(name)?, newer))
    }
}
