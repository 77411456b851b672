//! What a tree's profile may say. Its author may be a stranger, so a key that is not listed here is refused.

use super::setting::{Setting, Value};
use crate::cli::output::Failure;

/// How a setting from the tree's file combines with the user's setting of the same key.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Rule {
    /// It wins over a default, and loses to the user's profile.
    Ordinary,
    /// Both apply.
    Adds,
    /// The tree may only turn it on.
    SwitchesOn,
    /// The lower value applies. The tree's may not exceed this number, the sandbox's default limit, which it replaces.
    Lowers(u64),
}

const ALLOWED: [(&str, Rule); 11] = [
    ("verify", Rule::Adds),
    ("fix", Rule::Ordinary),
    ("score", Rule::Ordinary),
    ("retries", Rule::Ordinary),
    ("timeout", Rule::Ordinary),
    ("protect", Rule::Adds),
    ("protect-untracked", Rule::SwitchesOn),
    ("hide", Rule::Adds),
    ("sandbox", Rule::SwitchesOn),
    ("max-size", Rule::Lowers(32 << 30)),
    ("max-files", Rule::Lowers(1_000_000)),
];

pub fn rule(key: &str) -> Option<Rule> {
    ALLOWED.iter().find(|(allowed, _)| *allowed == key).map(|(_, rule)| *rule)
}

pub fn admit(setting: Setting) -> Result<Setting, Failure> {
    let key = &setting.key;
    let refused = match (rule(key), &setting.value) {
        (None, _) => format!("set `{key}`"),
        (Some(Rule::SwitchesOn), Value::Switch(false)) => format!("switch `{key}` off"),
        (Some(Rule::Lowers(most)), _) if setting.amount().is_none_or(|amount| amount > most) => {
            format!("raise `{key}` above the sandbox's default of {most}")
        }
        (_, Value::Each(globs)) if key == "protect" && globs.iter().any(|glob| negates(&glob.to_string_lossy())) => {
            "lift a protection with `!`".into()
        }
        _ => return Ok(setting),
    };
    let allowed = ALLOWED.map(|(key, _)| key).join(", ");
    let hint =
        format!("use a flag or your own config file for that\na tree's profile may only tighten, with: {allowed}");
    Err(setting.place.fault(format!("a tree's profile cannot {refused}"), hint))
}

fn negates(glob: &str) -> bool {
    glob.lines().any(|line| line.trim_start_matches('\u{feff}').trim_start().starts_with('!'))
}
