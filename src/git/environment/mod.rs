//! Prepares the environment variables for git, both in steps and in our own calls. It removes those that tie git to one
//! repository, and turns off prompts, pagers and editors.
//!
//! Only variables change. No file is read and no program is started, so the result is valid in any repository that a
//! step enters, and in a sandbox. Credential helpers and the choice of ssh program are left alone. Applying a policy
//! twice has the same effect as applying it once.

pub mod hook_index;

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};

/// A whole environment.
pub type Variables = BTreeMap<OsString, OsString>;

/// The variables that point git at one repository, whatever its working directory. Git exports them to hooks.
const REPOSITORY_VARIABLES: [&str; 13] = [
    "GIT_ALTERNATE_OBJECT_DIRECTORIES",
    "GIT_COMMON_DIR",
    "GIT_CONFIG",
    "GIT_DIR",
    "GIT_GRAFT_FILE",
    "GIT_IMPLICIT_WORK_TREE",
    "GIT_INDEX_FILE",
    "GIT_INTERNAL_SUPER_PREFIX",
    "GIT_OBJECT_DIRECTORY",
    "GIT_PREFIX",
    "GIT_QUARANTINE_PATH",
    "GIT_SHALLOW_FILE",
    "GIT_WORK_TREE",
];

const NO_PROMPTS: [(&str, &str); 6] = [
    ("GIT_TERMINAL_PROMPT", "0"),
    // Overrides `core.askPass`. If `false` is not on PATH, the prompt fails too.
    ("GIT_ASKPASS", "false"),
    ("SSH_ASKPASS", "false"),
    // Makes OpenSSH ask the askpass program instead of the terminal, however ssh was started.
    ("SSH_ASKPASS_REQUIRE", "force"),
    ("GCM_INTERACTIVE", "never"),
    // Overrides `core.pager` and `pager.<command>`.
    ("GIT_PAGER", "cat"),
];

/// These are config settings, not variables, so a step can override them with either `git -c core.editor=...` or
/// `GIT_EDITOR`.
const NO_EDITOR: [&str; 2] = [
    // The editor `:` tells git to accept the proposed text.
    "core.editor=:",
    // A setting cannot be unset, so this does what git does without it: use the ordinary editor.
    r#"sequence.editor=edit() { eval "$(git var GIT_EDITOR) \"\$@\""; }; edit"#,
];

const REFUSING_SEQUENCE_EDITOR: &str = "echo 'overlay-run: the inherited GIT_SEQUENCE_EDITOR might wait, so it was not \
    run; set it within the command, or pass --allow-prompts' >&2; false";

/// An empty `core.fsmonitor` turns it off in every version. Git before 2.36 would run `false` as a hook.
const NO_BACKGROUND_WORK: [&str; 3] = ["gc.auto=0", "maintenance.auto=false", "core.fsmonitor="];

/// Chooses which changes are made to git's environment.
#[derive(Clone, Copy, Debug, Default)]
pub struct EnvPolicy {
    /// Keep the variables that select a repository, such as `GIT_DIR`.
    pub keep_git_env: bool,
    pub allow_prompts: bool,
    /// Whether git runs in an attempt's mount, where background maintenance is turned off.
    pub inside_attempt: bool,
}

impl EnvPolicy {
    /// Edits `variables`. Call it last, after every other source of variables.
    pub fn apply(self, variables: &mut Variables) {
        let mut settings = Vec::new();
        if !self.keep_git_env {
            variables.retain(|name, _| !REPOSITORY_VARIABLES.iter().any(|listed| name == listed));
        }
        if !self.allow_prompts {
            variables.extend(NO_PROMPTS.map(|(name, value)| (name.into(), value.into())));
            put_ssh_in_batch_mode(variables);
            disable_editors(variables);
            settings.extend(NO_EDITOR);
        }
        if self.inside_attempt {
            settings.extend(NO_BACKGROUND_WORK);
        }
        add_settings(variables, &settings);
    }
}

fn disable_editors(variables: &mut Variables) {
    variables.remove(OsStr::new("GIT_EDITOR"));
    // An inherited sequence editor is usually a script. Skipping it would run a different rebase and report success, so
    // it is made to fail instead.
    if let Some(editor) = variables.get_mut(OsStr::new("GIT_SEQUENCE_EDITOR"))
        && ![":", "true", "/bin/true", "/usr/bin/true", "cat"].iter().any(|harmless| editor == harmless)
    {
        *editor = REFUSING_SEQUENCE_EDITOR.into();
    }
}

/// Adds `settings` as `git -c` would. None of them may contain a single quote.
///
/// `GIT_CONFIG_PARAMETERS` is used instead of `GIT_CONFIG_COUNT` for three reasons. It overrides everything inherited,
/// it survives a step that sets its own count, and it leaves the user's count unchanged.
fn add_settings(variables: &mut Variables, settings: &[&str]) {
    if !settings.is_empty() {
        let quoted: Vec<_> = settings.iter().map(|setting| format!("'{setting}'")).collect();
        append_once(variables.entry("GIT_CONFIG_PARAMETERS".into()).or_default(), &quoted.join(" "));
    }
}

/// Appends a batch-mode option to an inherited `GIT_SSH_COMMAND`, where git appends its own options.
///
/// The variable is never created. It would override `GIT_SSH` and every `core.sshCommand`, including those of
/// repositories that do not exist yet.
fn put_ssh_in_batch_mode(variables: &mut Variables) {
    let variant = variables.get(OsStr::new("GIT_SSH_VARIANT")).filter(|variant| *variant != "auto").cloned();
    let Some(command) = variables.get_mut(OsStr::new("GIT_SSH_COMMAND")).filter(|command| !command.is_empty()) else {
        return;
    };
    let kind = match variant {
        Some(variant) => variant.to_string_lossy().into_owned(),
        None => program_name(&command.to_string_lossy()),
    };
    match kind.as_str() {
        "ssh" => append_once(command, "-o BatchMode=yes"),
        "plink" | "putty" => append_once(command, "-batch"),
        // Git itself gives TortoisePlink `-batch`, and any other program may take no options at all.
        _ => {}
    }
}

/// The name by which git recognises the program of a shell command: no directory, no `.exe`, and in lower case.
fn program_name(command: &str) -> String {
    let mut word = String::new();
    let mut quote = None;
    let mut characters = command.trim_start().chars();
    while let Some(character) = characters.next() {
        match (character, quote) {
            ('\'' | '"', None) => quote = Some(character),
            (_, Some(open)) if character == open => quote = None,
            ('\\', None | Some('"')) => word.extend(characters.next()),
            (_, None) if character.is_ascii_whitespace() => break,
            _ => word.push(character),
        }
    }
    let name = word.rsplit('/').next().unwrap_or_default().to_ascii_lowercase();
    name.strip_suffix(".exe").unwrap_or(&name).into()
}

fn append_once(value: &mut OsString, words: &str) {
    if value.is_empty() {
        value.push(words);
    } else if value != words && !value.as_encoded_bytes().ends_with(format!(" {words}").as_bytes()) {
        value.push(format!(" {words}"));
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::ffi::OsStringExt;

    use super::*;

    fn applied(policy: EnvPolicy, mut variables: Variables) -> Variables {
        policy.apply(&mut variables);
        variables
    }

    fn variables(pairs: &[(&str, &str)]) -> Variables {
        pairs.iter().map(|(name, value)| (name.into(), value.into())).collect()
    }

    #[test]
    fn applying_twice_equals_applying_once() {
        let busy = [("GIT_SSH_COMMAND", "ssh"), ("GIT_CONFIG_PARAMETERS", "'a.b=c'"), ("GIT_SEQUENCE_EDITOR", "vi")];
        for bits in 0..8 {
            let [keep_git_env, allow_prompts, inside_attempt] = [1, 2, 4].map(|bit| bits & bit != 0);
            let policy = EnvPolicy { keep_git_env, allow_prompts, inside_attempt };
            for inherited in [&busy[..], &[], &[("GIT_CONFIG_PARAMETERS", "")]] {
                let once = applied(policy, variables(inherited));
                assert_eq!(applied(policy, once.clone()), once, "{policy:?}");
            }
        }
    }

    #[test]
    fn with_everything_allowed_outside_an_attempt_nothing_changes() {
        let inherited = variables(&[("GIT_DIR", "x"), ("GIT_EDITOR", "vi"), ("GIT_SSH_COMMAND", "ssh")]);
        let policy = EnvPolicy { keep_git_env: true, allow_prompts: true, inside_attempt: false };
        assert_eq!(applied(policy, inherited.clone()), inherited);
    }

    #[test]
    fn an_ssh_command_gains_only_an_option_that_its_program_takes() {
        for (command, variant, added) in [
            (&b"ssh -i \xff"[..], "auto", " -o BatchMode=yes"),
            (b" '/my tools/ssh' -v", "auto", " -o BatchMode=yes"),
            (br"/my\ tools/SSH.exe", "auto", " -o BatchMode=yes"),
            (br#""/it's/plink" -v"#, "auto", " -batch"),
            (b"wrapper", "ssh", " -o BatchMode=yes"),
            (b"wrapper", "putty", " -batch"),
            (b"wrapper /bin/ssh", "auto", ""),
            (b"/ssh/wrapper", "auto", ""),
            (b"tortoiseplink", "auto", ""),
            (b"ssh", "simple", ""),
            (b"", "ssh", ""),
        ] {
            let mut inherited = variables(&[("GIT_SSH_VARIANT", variant)]);
            inherited.insert("GIT_SSH_COMMAND".into(), OsString::from_vec(command.into()));
            let expected = OsString::from_vec([command, added.as_bytes()].concat());
            assert_eq!(applied(EnvPolicy::default(), inherited)[OsStr::new("GIT_SSH_COMMAND")], expected);
        }
    }
}
