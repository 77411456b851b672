//! The store that steps are given for pnpm. `scripts/check-toolchains` tries the same with pnpm itself.

use crate::support::{Run, Scratch, each_user};

const SHOW: &str = r#"echo "${npm_config_store_dir-unset} ${pnpm_config_store_dir-unset}""#;
const DEFAULT: &str = "HOME/.local/share/pnpm/store";

/// What a step has for pnpm 10 and for later ones, with `HOME` for the home directory.
#[track_caller]
fn stores(scratch: &Scratch, variables: &[(&str, &str)], options: &[&str]) -> String {
    // A PATH of the test's own, since the machine may have pnpm.
    scratch.sh(r#"mkdir -p "$OUT/bin"; for name in sh setsid; do ln -sf "$(command -v $name)" "$OUT/bin"; done"#);
    let home = scratch.home.to_str().unwrap();
    // In a file, since a command that names pnpm always gets a store.
    std::fs::write(scratch.tree.join("show"), SHOW).unwrap();
    let mut command = scratch.builder(options, ". ./show");
    command.env("PATH", scratch.out.join("bin"));
    command.envs(variables.iter().map(|(name, value)| (name, value.replace("HOME", home))));
    command.run().succeeds().stdout.trim().replace(home, "HOME")
}

#[test]
fn a_pnpm_project_gets_the_store_that_it_has_outside() {
    each_user(|scratch| {
        scratch.sh("touch pnpm-lock.yaml");
        assert_eq!(stores(scratch, &[], &[]), format!("{DEFAULT} {DEFAULT}"));
        assert_eq!(stores(scratch, &[("XDG_DATA_HOME", "HOME/d")], &[]), "HOME/d/pnpm/store HOME/d/pnpm/store");
        let both = [("XDG_DATA_HOME", "HOME/d"), ("PNPM_HOME", "HOME/p")];
        assert_eq!(stores(scratch, &both, &[]), "HOME/p/store HOME/p/store");
        assert_eq!(stores(scratch, &both, &["--sandbox"]), "HOME/p/store HOME/p/store");
    });
}

#[test]
fn only_a_step_that_may_run_pnpm_gets_a_store() {
    let scratch = Scratch::new();
    assert_eq!(stores(&scratch, &[], &[]), "unset unset");
    assert!(scratch.attempt(&[], SHOW).succeeds().stdout.ends_with("/pnpm/store\n"));
    scratch.sh(r#"mkdir web; echo '{"packageManager": "pnpm@10.0.0"}' >web/package.json"#);
    assert_eq!(stores(&scratch, &[], &[]), format!("{DEFAULT} {DEFAULT}"));
    scratch.sh(r#"rm -r web; touch "$OUT/bin/node""#);
    assert_eq!(stores(&scratch, &[], &[]), format!("unset {DEFAULT}"));
    scratch.sh(r#"touch "$OUT/bin/pnpm""#);
    assert_eq!(stores(&scratch, &[], &[]), format!("{DEFAULT} {DEFAULT}"));
    scratch.sh("touch package-lock.json");
    assert_eq!(stores(&scratch, &[], &[]), format!("unset {DEFAULT}"), "npm would warn of the first");
}

#[test]
fn the_users_own_store_is_respected() {
    let (old_only, new_only) = (format!("unset {DEFAULT}"), format!("{DEFAULT} unset"));
    for (setting, expected) in [
        ("echo store-dir=/s >.npmrc", old_only.as_str()),
        ("echo 'store-dir = \"s\"' >~/.npmrc", &old_only),
        ("echo store-dir=/s >~/.config/pnpm/rc", &old_only),
        ("mkdir web; touch web/package.json; echo store-dir=/s >web/.npmrc", &old_only),
        ("echo 'storeDir: /s' >~/.config/pnpm/config.yaml", &new_only),
        ("echo 'storeDir: /s' >pnpm-workspace.yaml", "unset unset"),
        ("echo 'storeDir: ~/s # mine' >pnpm-workspace.yaml", "HOME/s HOME/s"),
        ("echo 'store-dir=~/s' >.npmrc; echo store-dir=/s >~/.npmrc", &format!("HOME/s {DEFAULT}")),
        ("echo '# store-dir=/s' >~/.npmrc; mkfifo .npmrc", &format!("{DEFAULT} {DEFAULT}")),
    ] {
        let scratch = Scratch::new();
        scratch.sh(&format!("touch pnpm-lock.yaml; mkdir -p ~/.config/pnpm; {setting}"));
        assert_eq!(stores(&scratch, &[], &[]), expected, "{setting}");
    }
    let scratch = Scratch::new();
    scratch.sh("touch pnpm-lock.yaml");
    assert_eq!(stores(&scratch, &[("NPM_CONFIG_STORE_DIR", "/s"), ("pnpm_config_store_dir", "t")], &[]), "unset t");
    scratch.sh("echo store-dir=$HOME/s >~/.npmrc");
    assert_eq!(stores(&scratch, &[], &["--sandbox"]), format!("HOME/s {DEFAULT}"), "the sandbox hides ~/.npmrc");
}

#[test]
fn on_another_filesystem_than_home_the_store_is_at_the_top_of_it() {
    let scratch = Scratch::new_in("/dev/shm".as_ref());
    scratch.sh("touch pnpm-lock.yaml");
    let elsewhere = [("PNPM_HOME", env!("CARGO_TARGET_TMPDIR"))];
    assert_eq!(stores(&scratch, &elsewhere, &[]), "/dev/shm/.pnpm-store /dev/shm/.pnpm-store");
}
