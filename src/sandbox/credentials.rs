//! Where credentials and private records are usually kept. A sandbox hides these unless it is told to show them.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use crate::git::Variables;

const IN_HOME: &str = "
    .ssh .gnupg .password-store .pki .netrc .authinfo .authinfo.gpg .pgpass .my.cnf .Xauthority
    .aws .azure .boto .s3cfg .oci .kube .docker .vault-token .terraformrc .terraform.d/credentials.tfrc.json
    .pulumi/credentials.json .git-credentials .git-credential-cache
    .npmrc .yarnrc .yarnrc.yml .pypirc .gem/credentials .bundle/config .m2/settings.xml .m2/settings-security.xml
    .composer/auth.json .nuget/NuGet/NuGet.Config .huggingface .env
    .claude.json .claude.json.backup .gemini/oauth_creds.json .gemini/mcp-oauth-tokens.json .gemini/.env
    .aider/oauth-keys.env .aider.conf.yml .qwen/oauth_creds.json .qwen/.env .copilot/config.json .continue/.env
    .cline/data/secrets.json .factory/auth.json
    .mozilla .thunderbird .var/app snap
    .history .sh_history .bash_history .zsh_history .zhistory .python_history .node_repl_history .psql_history
    .mysql_history .sqlite_history .lesshst .viminfo";

const IN_CONFIG: &str = "
    gcloud doctl rclone containers/auth.json helm op sops git/credentials gh hub glab-cli github-copilot
    pypoetry/auth.toml pnpm/rc composer/auth.json anthropic cursor/auth.json goose/secrets.yaml
    google-chrome chromium BraveSoftware microsoft-edge vivaldi opera mozilla";

/// Each base directory's variable, its place in the home when that is not set, and what to hide in it.
const STORES: [(&str, &str, &str); 9] = [
    ("XDG_CONFIG_HOME", ".config", IN_CONFIG),
    (
        "XDG_DATA_HOME",
        ".local/share",
        "keyrings kwalletd python_keyring pki uv/credentials fish/fish_history atuin \
         opencode/auth.json opencode/mcp-auth.json amp/secrets.json",
    ),
    ("XDG_STATE_HOME", ".local/state", "overlay-run bash/history zsh/history"),
    (
        "XDG_CACHE_HOME",
        ".cache",
        "git/credential huggingface/token huggingface/stored_tokens mozilla google-chrome chromium",
    ),
    ("CARGO_HOME", ".cargo", "credentials credentials.toml"),
    ("GRADLE_USER_HOME", ".gradle", "gradle.properties"),
    ("CLAUDE_CONFIG_DIR", ".claude", ".credentials.json .claude.json backups"),
    ("CODEX_HOME", ".codex", "auth.json .credentials.json .env"),
    ("HOME", "", IN_HOME),
];

/// Each of these variables names another location for a credential store.
const LOCATION_VARIABLES: [&str; 9] = [
    "GNUPGHOME",
    "KUBECONFIG",
    "DOCKER_CONFIG",
    "GH_CONFIG_DIR",
    "CLOUDSDK_CONFIG",
    "AWS_SHARED_CREDENTIALS_FILE",
    "GOOGLE_APPLICATION_CREDENTIALS",
    "NETRC",
    "HISTFILE",
];

/// The paths of the credential stores, according to both this process's environment and the steps'. They need not
/// exist.
pub fn stores(variables: &Variables) -> BTreeSet<PathBuf> {
    let values = |name: &str| {
        let both = [std::env::var_os(name), variables.get(OsStr::new(name)).cloned()];
        both.into_iter().flatten().map(PathBuf::from).filter(|path| path.is_absolute()).collect::<BTreeSet<_>>()
    };
    let mut stores = BTreeSet::new();
    for (variable, usual, names) in STORES {
        let bases: BTreeSet<_> = values("HOME").iter().map(|home| home.join(usual)).chain(values(variable)).collect();
        for base in bases.iter().filter_map(|base| base.canonicalize().ok()) {
            stores.extend(names.split_whitespace().map(|name| base.join(name)));
        }
    }
    let moved = LOCATION_VARIABLES
        .iter()
        .filter_map(std::env::var_os)
        .flat_map(|list| Vec::from_iter(std::env::split_paths(&list)));
    stores.extend(moved.filter(|path| Path::is_absolute(path)));
    stores
}
