//! Prints a report for people. It is short, but every file that git cannot bring back is named or counted.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anstyle::Style;
use overlay_run::{
    Action, Change, Damage, Damaged, Disposition, FileType, GitSummary, Outcome, Reason, Report, Traffic,
};

use super::context::Global;
use super::output::{self, CYAN, DIM, GREEN, RED, YELLOW, count, escape, headline, hint_line, table};

/// How many changes that git could bring back, or that are new, are listed.
pub const SHORT: usize = 20;
/// How many refs are named.
const REFS: usize = 3;

/// How much to list.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Detail {
    /// A few changes, and all that git could not bring back.
    Short,
    /// Every change, but each ignored directory on one line.
    Folded,
    /// Every change, the steps and the request counts.
    Full,
}

type Row = Vec<(Style, String)>;

/// Tells how a run ended, as fully as `global` asks.
pub fn tell(report: &Report, global: &Global) {
    let verdict = &report.verdict;
    // A builder that fails prints its own error.
    let is_news = verdict.exit_code != 0 && (verdict.reason != Reason::BuilderFailed || verdict.hint.is_some());
    if global.quiet && !is_news && report.changed_outside.is_empty() {
        return report.retention_warnings.iter().for_each(|warning| output::say(&headline(warning)));
    }
    let earlier = report.still_kept.then(|| format!(" {} stays kept as it was.", report.attempt));
    let mut text = headline(&(outcome(report) + &earlier.unwrap_or_default()));
    if global.quiet {
        text += &(output::conflict_lines(&report.conflicts) + &note_lines(&report.retention_warnings));
    } else {
        text += &body(report, if global.verbose { Detail::Full } else { Detail::Short });
    }
    let has_changes =
        !(report.changes.is_empty() && report.held_back.is_empty() && report.git == GitSummary::default());
    let restore = (report.in_trash && (has_changes || report.omits_changes))
        .then(|| restore_hint(&report.attempt, report.still_kept));
    output::say(&(text + &hint_line(hint(report).as_deref()) + &hint_line(restore.as_deref())));
}

/// The lines under the headline.
pub fn body(report: &Report, detail: Detail) -> String {
    let mut text = table("  ", &rows(&report.changes, detail)) + &git_line(&report.git, detail);
    if report.omits_changes && report.in_trash {
        text += &format!("  {DIM}too many changes to list; `overlay-run show {}` lists them{DIM:#}\n", report.attempt);
    }
    text += &(held_back_lines(report) + &conflict_lines(report));
    text += &(damage_lines(report, detail) + &network_lines(&report.network, detail));
    for caution in &report.cautions {
        text += &format!("  {RED}caution:{RED:#} {}\n", escape(caution.as_bytes()));
    }
    text += &note_lines(&report.warnings);
    if detail == Detail::Full {
        for step in &report.steps {
            text += &format!(
                "  {DIM}{}: exit {} after {:.2} s{DIM:#}\n",
                escape(step.id.as_bytes()),
                step.exit_code,
                step.seconds
            );
        }
        if !report.requests.is_empty() {
            let counts: Vec<_> = report.requests.iter().map(|(kind, number)| format!("{number} {kind}")).collect();
            text += &format!("  {DIM}requests: {}{DIM:#}\n", counts.join(", "));
        }
    }
    text
}

pub fn note_lines(notes: &[String]) -> String {
    notes.iter().map(|note| format!("  {YELLOW}note:{YELLOW:#} {}\n", escape(note.as_bytes()))).collect()
}

/// How to get back the discarded attempt `reference`.
pub fn restore_hint(reference: &str, is_name_taken: bool) -> String {
    let rename = if is_name_taken { " --as NEW" } else { "" };
    format!("`overlay-run restore {reference}{rename}` brings it back from the trash")
}

fn conflict_lines(report: &Report) -> String {
    let mergeable = BTreeSet::from_iter(&report.mergeable);
    let line = |path: &PathBuf| match mergeable.contains(path) {
        true => format!("  {YELLOW}conflict:{YELLOW:#} {} (would merge)\n", output::path(path)),
        false => output::conflict_lines(std::slice::from_ref(path)),
    };
    report.conflicts.iter().map(line).collect()
}

fn git_line(git: &GitSummary, detail: Detail) -> String {
    let short = |id: &Option<String>| id.as_ref().map_or("none".into(), |id| id.chars().take(7).collect::<String>());
    let mut parts =
        Vec::from_iter(git.head.as_ref().map(|[old, new]| format!("HEAD {} -> {}", short(old), short(new))));
    let named = if detail == Detail::Full { git.refs.len() } else { git.refs.len().min(REFS) };
    parts.extend(git.refs[..named].iter().map(|name| escape(name.as_bytes())));
    parts.extend((named < git.refs.len()).then(|| count(git.refs.len() - named, "other ref")));
    parts.extend(git.index.then(|| "the index".into()));
    if parts.is_empty() { String::new() } else { format!("  {CYAN}git:{CYAN:#} {}\n", parts.join(", ")) }
}

fn damage_lines(report: &Report, detail: Detail) -> String {
    let named = if detail == Detail::Short { SHORT } else { usize::MAX };
    let line = |one: &Damaged| format!("  {RED}damaged:{RED:#} {} ({})\n", output::path(&one.path), one.cause);
    let mut text: String = report.damaged.iter().take(named).map(line).collect();
    if report.damaged.len() > named {
        text += &format!("  {DIM}and {} more (-v lists all){DIM:#}\n", report.damaged.len() - named);
    }
    let can_skip = !text.is_empty() && report.damaged.iter().all(|one| one.cause != Damage::Unknown);
    let is_in_hint = report.verdict.hint.as_ref().is_some_and(|hint| hint.contains("--skip-damaged"));
    if can_skip && !is_in_hint && report.outcome == Outcome::Kept {
        text += &format!("  {DIM}`overlay-run commit --skip-damaged {}` lands the rest{DIM:#}\n", report.attempt);
    }
    text
}

/// The refused targets, unless a later run allowed them. In full detail, the allowed ones too.
fn network_lines(network: &[Traffic], detail: Detail) -> String {
    let is_allowed =
        |it: &Traffic| network.iter().any(|other| other.allowed && (&other.host, other.port) == (&it.host, it.port));
    let refused =
        Vec::from_iter(network.iter().filter(|it| !it.allowed && (it.local || it.port == 0 || !is_allowed(it))));
    let named = if detail == Detail::Short { SHORT } else { usize::MAX };
    let line = |it: &&Traffic| format!("  {YELLOW}refused:{YELLOW:#} {}\n", escape(it.explanation().as_bytes()));
    let mut text: String = refused.iter().take(named).map(line).collect();
    if refused.len() > named {
        text += &format!("  {DIM}and {} more (-v lists all){DIM:#}\n", refused.len() - named);
    }
    for Traffic { host, port, count: times, .. } in network.iter().filter(|it| it.allowed && detail == Detail::Full) {
        text +=
            &format!("  {DIM}reached: {}:{port}, {}{DIM:#}\n", escape(host.as_bytes()), count(*times as usize, "time"));
    }
    text
}

fn held_back_lines(report: &Report) -> String {
    let mut text = String::new();
    for path in &report.held_back {
        let keys = report.held_back_keys.get(path).map(|keys| format!(" ({})", escape(keys.join(", ").as_bytes())));
        text += &format!("  {YELLOW}held back:{YELLOW:#} {}{}\n", output::path(path), keys.unwrap_or_default());
    }
    let causes: [(&[&str], &str); 2] = [
        (&["core.bare", "core.worktree"], "`git init` or `git config`"),
        (&["user.name", "user.email"], "`git config` to give itself an identity"),
    ];
    for (keys, command) in causes {
        if let Some(key) = report.held_back_keys.values().flatten().find(|key| keys.contains(&key.as_str())) {
            text += &format!(
                "  {YELLOW}note:{YELLOW:#} {key} was likely set by a test that ran {command}, and reached this repository \
                 instead of its own through GIT_DIR or its working directory\n"
            );
        }
    }
    if !text.is_empty() {
        text += &format!("  {DIM}what is held back lands only with --allow-git-config{DIM:#}\n");
    }
    text
}

/// The headline. It does not call the tree untouched if a part of one of its repositories changed.
fn outcome(report: &Report) -> String {
    let text = outcome_within_roots(report);
    if report.changed_outside.is_empty() {
        return text;
    }
    let parts = Vec::from_iter(report.changed_outside.iter().map(|part| part.display().to_string())).join(", ");
    let text = text.replace(" The tree is untouched.", "");
    format!("{text} Git's files in {parts} changed, and cannot be rolled back: they lie outside the tree.")
}

fn outcome_within_roots(report: &Report) -> String {
    let name = &report.attempt;
    let cause = report.verdict.message.as_deref().map(|cause| cause.trim_end_matches('.'));
    match (report.outcome, cause) {
        // The error of a failed commit already says what became of the tree.
        (_, Some(cause)) if cause.starts_with("not committed: ") => format!("{cause}."),
        (Outcome::Committed, None) if report.changes.is_empty() => "committed, with no change to the work tree.".into(),
        (Outcome::Committed, None) => format!("committed {}.", count(report.changes.len(), "change")),
        (Outcome::Committed, Some(cause)) => format!("committed, but {cause}."),
        (Outcome::Kept, None) => format!("kept as {name}. The tree is untouched."),
        (Outcome::Kept, Some(cause)) => format!("kept as {name}, {cause}. The tree is untouched."),
        (Outcome::Conflict, Some(cause)) => format!("not committed: {cause}. The tree is untouched."),
        (_, Some(cause)) if report.steps.is_empty() => format!("{cause}. The tree is untouched."),
        (_, Some(cause)) => format!("rolled back, {cause}. The tree is untouched."),
        (_, None) => "rolled back. The tree is untouched.".into(),
    }
}

fn hint(report: &Report) -> Option<String> {
    let name = &report.attempt;
    let next = || format!("see `overlay-run diff {name}`, then `commit {name}` or `rollback {name}`");
    report.verdict.hint.clone().or_else(|| (report.outcome == Outcome::Kept).then(next))
}

/// Whether the change takes away something that exists nowhere else.
fn displaces_untracked(change: &Change) -> bool {
    change.disposition == Disposition::UntrackedExisting && change.file_type != FileType::Dir
}

fn rows(changes: &[Change], detail: Detail) -> Vec<Row> {
    let mut folded: BTreeMap<&Path, Vec<&Change>> = BTreeMap::new();
    let (mut rows, mut optional, mut left_out) = (Vec::new(), 0, 0);
    for (index, change) in changes.iter().enumerate() {
        // A directory that came or went with its entries needs no line of its own.
        let is_implied = matches!(change.action, Action::Added | Action::Deleted)
            && change.file_type == FileType::Dir
            && changes.get(index + 1).is_some_and(|next| next.path.starts_with(&change.path));
        match &change.ignored_dir {
            _ if detail == Detail::Full => rows.push(row(change)),
            Some(dir) => folded.entry(dir).or_default().push(change),
            None if is_implied => {}
            // A covered build directory is full of such files.
            None if displaces_untracked(change) && change.path.is_relative() => rows.push(row(change)),
            None if optional == SHORT && detail == Detail::Short => left_out += 1,
            None => {
                optional += 1;
                rows.push(row(change));
            }
        }
    }
    rows.extend(folded.iter().map(|(dir, changes)| folded_row(dir, changes)));
    if left_out > 0 {
        rows.push(vec![Default::default(), (DIM, format!("and {left_out} more (-v lists all)"))]);
    }
    rows
}

fn row(change: &Change) -> Row {
    let letter = match change.action {
        Action::Added => (GREEN, "A"),
        Action::Deleted => (RED, "D"),
        Action::Renamed => (CYAN, "R"),
        _ => (YELLOW, "M"),
    };
    let from = change.from.as_deref().map(|from| format!("{} -> ", output::path(from))).unwrap_or_default();
    let slash = if change.file_type == FileType::Dir { "/" } else { "" };
    let disposition = match change.disposition {
        Disposition::Tracked => (Style::new(), "tracked"),
        Disposition::UntrackedExisting => (YELLOW, "untracked-existing"),
        _ => (Style::new(), "new"),
    };
    let process = change.process.as_deref().map(|name| format!(" ({name})")).unwrap_or_default();
    vec![
        (letter.0, letter.1.into()),
        (Style::new(), format!("{from}{}{slash}", output::path(&change.path))),
        (disposition.0, disposition.1.into()),
        (DIM, escape((change.by.join(", ") + &process).as_bytes())),
    ]
}

fn folded_row(dir: &Path, changes: &[&Change]) -> Row {
    let files = changes.iter().filter(|change| change.file_type != FileType::Dir).count();
    let mut what = format!("ignored, {}", count(files, "file"));
    let displaced: Vec<_> = changes.iter().filter(|change| displaces_untracked(change)).collect();
    let deleted = displaced.iter().filter(|change| change.action == Action::Deleted).count();
    for (number, verb) in [(displaced.len() - deleted, "overwritten"), (deleted, "deleted")] {
        if number > 0 {
            what += &format!(", {number} {verb}");
        }
    }
    let mut steps: Vec<&str> = Vec::new();
    for step in changes.iter().flat_map(|change| &change.by) {
        if !steps.contains(&step.as_str()) {
            steps.push(step);
        }
    }
    let style = if displaced.is_empty() { Style::new() } else { YELLOW };
    vec![
        Default::default(),
        (Style::new(), output::path(dir) + "/"),
        (style, what),
        (DIM, escape(steps.join(", ").as_bytes())),
    ]
}
