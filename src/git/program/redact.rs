//! Removes credentials from the output of git, a credential helper or a server.

const HIDDEN: &str = "***";

/// Masks the user part and the query of each URL, and whatever follows a header or a key that names a secret.
pub fn redact(text: &str) -> String {
    let lines = text.lines().map(|line| {
        let lower = line.to_ascii_lowercase();
        let keys = ["authorization:", "cookie:", "password=", "token=", "credential="];
        let secret = keys.iter().filter_map(|key| Some(lower.find(key)? + key.len())).min();
        let shown = secret.map_or(line.to_owned(), |start| format!("{}{HIDDEN}", &line[..start]));
        shown.split(' ').map(redact_url).collect::<Vec<_>>().join(" ")
    });
    lines.collect::<Vec<_>>().join("\n")
}

fn redact_url(word: &str) -> String {
    let Some((scheme, rest)) = word.split_once("://") else { return word.into() };
    // A password may hold any character, so everything up to the last `@` goes.
    let rest = rest.rsplit_once('@').map_or(rest.into(), |(_, host)| format!("{HIDDEN}@{host}"));
    let rest = rest.split_once('?').map_or(rest.clone(), |(path, _)| format!("{path}?{HIDDEN}"));
    format!("{scheme}://{rest}")
}

#[cfg(test)]
mod tests {
    use super::redact;

    #[test]
    fn no_credential_is_left() {
        for (said, shown) in [
            (
                "unable to access 'https://me:p@ss/w@host/r.git/': 401",
                "unable to access 'https://***@host/r.git/': 401",
            ),
            ("To https://ghp_x@host/r?key=s now", "To https://***@host/r?*** now"),
            ("=> Send header: Authorization: Basic abc\nnext", "=> Send header: Authorization:***\nnext"),
            ("password=hunter 2", "password=***"),
            ("git@host:r.git é", "git@host:r.git é"),
        ] {
            assert_eq!(redact(said), shown);
        }
    }
}
