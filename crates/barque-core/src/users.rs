//! Static users, of whose tokens only hashes are kept.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::Invalid;
use crate::identity::KeyedCertificate;
use crate::secret::Secret;
use crate::stored::Stored;

pub const MOST_USERS: usize = 1000;
const LONGEST_NAME: usize = 128;
/// Each one costs a slow hash for every unknown token.
const MOST_SALTS: usize = 4;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Salt(pub [u8; 16]);

/// A generated token is too random to guess. An imported one may be a password, and gets a slow hash.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct TokenHash {
    pub salt: Option<Salt>,
    pub digest: [u8; 32],
}

const SLOW_SCHEME: &str = "pbkdf2-sha256-600000";

impl FromStr for TokenHash {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        fn bytes<const N: usize>(digits: &str) -> Option<[u8; N]> {
            hex::decode(digits).ok()?.try_into().ok()
        }
        let read = || match text.split(':').collect::<Vec<_>>()[..] {
            ["sha256", digest] => Some(Self { salt: None, digest: bytes(digest)? }),
            [SLOW_SCHEME, salt, digest] => Some(Self { salt: Some(Salt(bytes(salt)?)), digest: bytes(digest)? }),
            _ => None,
        };
        read().ok_or_else(|| Invalid("a user's hash is malformed; `barque user add` makes one".into()))
    }
}

impl fmt::Display for TokenHash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.salt {
            Some(salt) => write!(f, "{SLOW_SCHEME}:{}:{}", hex::encode(salt.0), hex::encode(self.digest)),
            None => write!(f, "sha256:{}", hex::encode(self.digest)),
        }
    }
}

impl fmt::Debug for TokenHash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<hash>")
    }
}

stored_as_text!(TokenHash);

/// One credential. A user who has both a token and a password has two entries.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct User {
    pub name: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub uid: String,
    #[serde(default)]
    pub groups: Vec<String>,
    pub hash: TokenHash,
}

pub fn check_name(name: &str) -> Result<String, Invalid> {
    if name.is_empty() || name.len() > LONGEST_NAME || name.trim() != name || name.contains(char::is_control) {
        return Err(Invalid(format!("a user's or group's name is 1 to {LONGEST_NAME} printable characters")));
    }
    Ok(name.into())
}

pub fn validate(users: &[User]) -> Result<(), Invalid> {
    if users.len() > MOST_USERS || serde_json::json!(users).to_string().len() > 256 << 10 {
        return Err(Invalid(format!("there can be at most {MOST_USERS} static users, in 256 KiB; use OIDC for more")));
    }
    if users.iter().filter_map(|user| user.hash.salt).collect::<BTreeSet<_>>().len() > MOST_SALTS {
        return Err(Invalid(format!("the users' hashes may have at most {MOST_SALTS} different salts")));
    }
    let mut seen = BTreeSet::new();
    for user in users {
        user.groups.iter().chain([&user.name]).try_for_each(|name| check_name(name).map(drop))?;
        if !seen.insert(user.hash) {
            return Err(Invalid(format!(
                "{} has the same token or password as another user, and a bearer token must tell them apart",
                user.name
            )));
        }
    }
    Ok(())
}

/// What a master's token webhook serves from.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Directory {
    pub certificate: KeyedCertificate,
    pub users: Vec<User>,
}

impl Stored for Directory {
    const KIND: &'static str = "user directory";
    const FORMAT: u32 = 1;
}

/// One line of `known_tokens.csv` or `basic_auth.csv`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ClassicUser {
    pub token: Secret,
    pub name: String,
    pub uid: String,
    pub groups: Vec<String>,
}

/// Both files are `secret,user,uid[,"group,group"]`. Errors never quote a line, which holds a secret.
pub fn read_classic(bytes: &[u8]) -> Result<Vec<ClassicUser>, Invalid> {
    let text = Secret::from(crate::config::decode(bytes).map_err(|reason| Invalid(reason.into()))?);
    let lines = (1..).zip(text.expose().lines().map(str::trim));
    let mut users = Vec::new();
    for (number, line) in lines.filter(|(_, line)| !line.trim_matches([',', ' ']).is_empty()) {
        let is_heading = users.is_empty() && is_heading(line);
        match classic_line(line) {
            _ if is_heading => {}
            // A password may start with #, and Kubernetes knew no comments.
            Err(_) if line.starts_with('#') => {}
            Ok(_) if line.starts_with('#') => {
                return Err(Invalid(format!(
                    "line {number} starts with #. Delete it if it is a comment; put the secret in quotes if it is not"
                )));
            }
            Ok(user) if users.len() < MOST_USERS => users.push(user),
            Ok(_) => return Err(Invalid(format!("it holds more than {MOST_USERS} users"))),
            Err(Invalid(reason)) => return Err(Invalid(format!("line {number}: {reason}"))),
        }
    }
    Ok(users)
}

/// Taken as a user, a heading would let anyone in with the word `token`.
fn is_heading(line: &str) -> bool {
    let line = line.to_ascii_lowercase();
    let words: Vec<&str> = line.split(',').map(|word| word.trim_matches(['"', ' ', '#'])).collect();
    matches!(words[..], ["token" | "password" | "secret", "user" | "username" | "user name" | "name", ..])
}

fn classic_line(line: &str) -> Result<ClassicUser, Invalid> {
    // The reader takes a quote for one only at the very start of a field.
    let line = Secret::from(line.replace(", \"", ",\""));
    let mut reader =
        csv::ReaderBuilder::new().has_headers(false).trim(csv::Trim::All).from_reader(line.expose().as_bytes());
    let record = reader.records().next().and_then(Result::ok).unwrap_or_default();
    let [token, name, uid, groups @ ..] = &record.iter().collect::<Vec<_>>()[..] else {
        return Err(Invalid("expected a secret, a user name and a uid, with commas between".into()));
    };
    if token.is_empty() || token.len() > 4096 || !token.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err(Invalid(
            "a bearer token is printable ASCII without spaces; give this user a new one with `barque user add`".into(),
        ));
    }
    if groups.iter().skip(1).any(|group| !group.is_empty()) {
        return Err(Invalid("Kubernetes ignores a fifth column. Several groups go in one pair of quotes".into()));
    }
    let groups = groups.iter().flat_map(|groups| groups.split(',')).map(str::trim).filter(|group| !group.is_empty());
    Ok(ClassicUser {
        token: (*token).to_owned().into(),
        name: check_name(name)?,
        uid: (*uid).into(),
        groups: groups.map(check_name).collect::<Result<_, _>>()?,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn classic_files_are_read_as_people_save_them() {
        let text = "\u{feff}token,user,uid,groups\r\n# ours\r\n\r\ns3cret,ann,1, \"dev, ops\" \r\n,,,\r\n\"#pass,word\",bob,2,";
        let users = read_classic(text.as_bytes()).unwrap();
        let seen: Vec<_> = users.iter().map(|user| (user.token.expose(), &*user.name, user.groups.join("+"))).collect();
        assert_eq!(seen, [("s3cret", "ann", "dev+ops".into()), ("#pass,word", "bob", String::new())]);
    }

    #[test]
    fn a_doubtful_line_is_refused_without_its_secret() {
        for line in
            ["s3cret,ann", "s3cret;ann;1", "s3cret x,ann,1", "s3cret,ann,1,dev,ops", "#s3cret,ann,1", "s3cret,,1"]
        {
            let Invalid(reason) = read_classic(format!("a,b,c\n{line}").as_bytes()).unwrap_err();
            assert!(reason.contains("line 2") && !reason.contains("s3cret"), "{reason}");
        }
    }
}
