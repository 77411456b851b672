//! Which setting of a key holds, where the defaults, the user's profile and the tree's profile each have one.

use super::document::Document;
use super::setting::Setting;
use super::trust::{self, Rule};

/// The settings that hold, the weakest first.
pub fn combine(mut user: Document, mut tree: Document, profile: Option<&str>) -> Vec<Setting> {
    let chosen = |document: &mut Document| profile.and_then(|name| document.profiles.remove(name)).unwrap_or_default();
    let (own, trees) = (chosen(&mut user), chosen(&mut tree));
    let mut settings = user.defaults;
    settings.retain(|default| own.iter().all(|setting| setting.key != default.key || setting.adds_up()));
    settings.extend(own);
    for setting in trees {
        let rival = settings.iter().position(|rival| rival.key == setting.key);
        match (rival, trust::rule(&setting.key)) {
            (None, _) | (_, Some(Rule::Adds)) => settings.push(setting),
            (Some(rival), rule) if replaces(&setting, &settings[rival], rule) => settings[rival] = setting,
            _ => {}
        }
    }
    settings.retain(|setting| !setting.arguments().is_empty());
    settings.sort_by_key(|setting| setting.source);
    settings
}

fn replaces(trees: &Setting, users: &Setting, rule: Option<Rule>) -> bool {
    match rule {
        Some(Rule::Ordinary) => trees.source > users.source,
        Some(Rule::SwitchesOn) => users.arguments().is_empty(),
        Some(Rule::Lowers(_)) => trees.amount().zip(users.amount()).is_some_and(|(trees, users)| trees < users),
        Some(Rule::Adds) | None => false,
    }
}
