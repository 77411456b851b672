//! A long listing that was left unfinished is reused, but only while that hides no name.

use std::collections::BTreeSet;
use std::time::Duration;

use super::*;

impl Fixture {
    /// Begins a listing of the root, and reads at most `most` names of it.
    fn listed(&self, most: usize) -> BTreeSet<String> {
        let mut names = BTreeSet::new();
        let mut accept = |name: &[u8]| names.len() < most && names.insert(String::from_utf8(name.into()).unwrap());
        self.layer.list(ROOT, 0, |_, name, _| name.starts_with(b".") || accept(name)).unwrap();
        names
    }

    fn listing(&self) -> Arc<node::Listing> {
        self.layer.table.get(ROOT).unwrap().state.read().entries().unwrap().listing.clone().unwrap()
    }

    fn remove_first(&self) -> String {
        let name = self.listed(1).pop_first().unwrap();
        self.layer.remove(ROOT, name.as_bytes(), false, &None).unwrap();
        name
    }
}

#[test]
fn a_reused_listing_has_every_name() {
    let mut names = BTreeSet::from_iter((0..300).map(|number| number.to_string()));
    let it = fixture(&Vec::from_iter(names.iter().map(|name| (name.as_str(), &b""[..]))));
    std::thread::sleep(Duration::from_secs(3));
    let remove_some = |names: &mut BTreeSet<String>| (0..3).for_each(|_| assert!(names.remove(&it.remove_first())));

    remove_some(&mut names);
    let reused = it.listing();
    remove_some(&mut names);
    assert_eq!(it.listed(usize::MAX), names);
    assert!(Arc::ptr_eq(&reused, &it.listing()));

    it.create("made", b"");
    names.insert("made".into());
    assert_eq!(it.listed(usize::MAX), names);

    let mark = it.layer.mark();
    remove_some(&mut names.clone());
    it.layer.return_to(mark).unwrap();
    assert_eq!(it.listed(usize::MAX), names);

    fs::write(it.tree.path().join("outside"), "").unwrap();
    names.insert("outside".into());
    assert_eq!(it.listed(usize::MAX), names);
}
