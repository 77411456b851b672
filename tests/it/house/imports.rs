//! Which source files use which, read from their syntax.
//!
//! A file uses the file that defines an item that it names, through however many re-exports. Declaring a module or
//! re-exporting an item is no use of it, and test code is left out.

use std::collections::{BTreeMap, BTreeSet};

use syn::visit::{self, Visit};

/// The names from the top of the crate to a module or an item.
type ItemPath = Vec<String>;

/// For each module that has a file, those that it uses.
pub type Graph = BTreeMap<ItemPath, BTreeSet<ItemPath>>;

#[derive(Default)]
struct Source {
    /// Each name that a `use` brings in, the path that it stands for, and whether it is re-exported.
    imports: Vec<(String, ItemPath, bool)>,
    /// The paths in the code itself.
    mentions: Vec<ItemPath>,
}

impl Source {
    fn import(&mut self, mut path: ItemPath, tree: &syn::UseTree, is_exported: bool) {
        let (ident, name) = match tree {
            syn::UseTree::Path(step) => {
                path.push(step.ident.to_string());
                return self.import(path, &step.tree, is_exported);
            }
            syn::UseTree::Group(group) => {
                return group.items.iter().for_each(|tree| self.import(path.clone(), tree, is_exported));
            }
            syn::UseTree::Glob(_) => return self.mentions.push(path),
            syn::UseTree::Name(name) => (&name.ident, &name.ident),
            syn::UseTree::Rename(rename) => (&rename.ident, &rename.rename),
        };
        path.extend((ident != "self").then(|| ident.to_string()));
        let name = if name == "self" { path.last().unwrap().clone() } else { name.to_string() };
        self.imports.push((name, path, is_exported));
    }
}

impl Visit<'_> for Source {
    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        self.import(Vec::new(), &item.tree, !matches!(item.vis, syn::Visibility::Inherited));
    }

    fn visit_item_mod(&mut self, _: &syn::ItemMod) {}

    fn visit_visibility(&mut self, _: &syn::Visibility) {}

    fn visit_path(&mut self, path: &syn::Path) {
        self.mentions.push(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        visit::visit_path(self, path);
    }
}

/// The module in which `path`, written in module `from`, is defined; `None` for another crate's or a local name.
fn resolve(sources: &BTreeMap<ItemPath, Source>, from: &[String], path: &[String]) -> Option<ItemPath> {
    let mut module = from.to_vec();
    for (number, name) in path.iter().enumerate() {
        let child = [&module[..], std::slice::from_ref(name)].concat();
        let import = sources.get(&module)?.imports.iter().find(|(imported, ..)| imported == name);
        match (name.as_str(), import) {
            ("crate", _) => module.clear(),
            ("super", _) => drop(module.pop()),
            ("self", _) => {}
            _ if sources.contains_key(&child) => module = child,
            (_, Some((_, target, _))) if target[0] != *name => {
                return resolve(sources, &module, &[target, &path[number + 1..]].concat());
            }
            _ => return (number > 0).then_some(module),
        }
    }
    Some(module)
}

/// `files` are paths under `src`, each with its code.
pub fn graph(files: &[(String, String)]) -> Graph {
    let mut sources = BTreeMap::new();
    for (path, code) in files {
        let names = path.strip_prefix("src/").unwrap().strip_suffix(".rs").unwrap().split('/');
        let module: ItemPath = names.filter(|name| !["mod", "lib"].contains(name)).map(String::from).collect();
        if !module.iter().any(|name| name == "tests") {
            let mut source = Source::default();
            source.visit_file(&syn::parse_file(code).unwrap_or_else(|error| panic!("{path}: {error}")));
            sources.insert(module, source);
        }
    }
    let uses = |module: &ItemPath, source: &Source| {
        // A module's name alone says nothing: what counts is the item that is named through it.
        let is_module = |name: &String, found: &ItemPath| found.last() == Some(name);
        let imported = source.imports.iter().filter(|(.., is_exported)| !is_exported).map(|(_, path, _)| path);
        let named = imported.chain(&source.mentions).filter_map(|path| {
            resolve(&sources, module, path).filter(|found| found != module && !is_module(path.last().unwrap(), found))
        });
        named.collect()
    };
    sources.iter().map(|(module, source)| (module.clone(), uses(module, source))).collect()
}

/// Each group of files that use each other, directly or not, with the uses that tie it together.
pub fn circles(graph: &Graph) -> BTreeSet<String> {
    let reached = |from: &ItemPath| {
        let (mut seen, mut pending) = (BTreeSet::new(), vec![from]);
        while let Some(module) = pending.pop() {
            pending.extend(graph[module].iter().filter(|used| seen.insert((*used).clone())));
        }
        seen
    };
    let reach: BTreeMap<_, _> = graph.keys().map(|module| (module, reached(module))).collect();
    let circle = |module: &ItemPath| {
        let members: Vec<_> = reach[module].iter().filter(|other| reach[other].contains(module)).collect();
        let ties = |from: &&ItemPath| {
            let used = graph[*from].iter().filter(|used| members.contains(used)).map(|used| used.join("::"));
            format!("{} uses {}", from.join("::"), used.collect::<Vec<_>>().join(", "))
        };
        members.iter().map(ties).collect::<Vec<_>>().join("; ")
    };
    graph.keys().map(circle).filter(|circle| !circle.is_empty()).collect()
}
