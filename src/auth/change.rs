//! What an admin asks to have changed in the files.
//!
//! A signature covers the fields' values run together, and neither their names nor the request's code.
//! So the signed text of another request could be cut up into a change, with the leftovers in fields that
//! nobody reads. A change therefore has no room for leftovers. Some texts fit without any, so the guard
//! also limits where a change may come from.

use std::borrow::Cow;
use std::fmt;
use std::path::{Path, PathBuf};

use smol_str::SmolStr;

use super::acl_files::{AclError, Files};
use super::address::{Addresses, split_list};
use super::file::{ACCOUNT_FIELDS, AclFile, Entry, KEY_CHARS_MIN, MASK, Perm, split_grant};
use crate::model::excerpt;

/// The names and values that an admin has given. Of equal names the last counts.
pub type Fields<'a> = [(Cow<'a, str>, Cow<'a, str>)];

pub struct Change(Kind);

enum Kind {
    Put(Update),
    Delete(SmolStr),
    WhiteList(Option<PathBuf>, Vec<Addresses>),
}

/// What is `None` stays as it is.
struct Update {
    access_key: SmolStr,
    secret_key: Option<String>,
    white_list: Option<Addresses>,
    is_admin: Option<bool>,
    default_topic_perm: Option<Perm>,
    default_group_perm: Option<Perm>,
    topic_perms: Option<Vec<(SmolStr, Perm)>>,
    group_perms: Option<Vec<(SmolStr, Perm)>>,
}

impl Change {
    pub fn put_account(fields: &Fields<'_>) -> Result<Self, AclError> {
        refuse_leftovers(fields, &ACCOUNT_FIELDS)?;
        let long = format!("text of {KEY_CHARS_MIN} characters or more");
        let key = |text: &str| (text.chars().count() >= KEY_CHARS_MIN).then(|| text.to_owned());
        let list = format!("a list such as A=PUB,B=SUB, with {}", Perm::WORDS);
        let grant = |text: &str| {
            let (name, perm) = split_grant(text)?;
            Some((name, Perm::parse(perm)?))
        };
        let grants = |key| {
            given(fields, key, &list, |text| {
                split_list(text).map(grant).collect()
            })
        };
        let white_list = given(
            fields,
            "whiteRemoteAddress",
            Addresses::FORMS,
            Addresses::parse,
        );
        let secret = |text: &str| match text {
            MASK => Some(None),
            _ => key(text).map(Some),
        };
        let boolean = |text: &str| text.to_ascii_lowercase().parse().ok();
        let access_key = filled(fields, "accessKey", &long, key)?;
        Ok(Self(Kind::Put(Update {
            access_key: access_key.ok_or_else(|| missing("accessKey"))?.into(),
            secret_key: filled(fields, "secretKey", &long, secret)?.flatten(),
            white_list: white_list?,
            is_admin: filled(fields, "admin", "true or false", boolean)?,
            default_topic_perm: filled(fields, "defaultTopicPerm", Perm::WORDS, Perm::parse)?,
            default_group_perm: filled(fields, "defaultGroupPerm", Perm::WORDS, Perm::parse)?,
            topic_perms: grants("topicPerms")?,
            group_perms: grants("groupPerms")?,
        })))
    }

    pub fn delete_account(fields: &Fields<'_>) -> Result<Self, AclError> {
        refuse_leftovers(fields, &["accessKey"])?;
        let name = field(fields, "accessKey").ok_or_else(|| missing("accessKey"))?;
        Ok(Self(Kind::Delete(name.into())))
    }

    pub fn set_white_list(fields: &Fields<'_>) -> Result<Self, AclError> {
        const KEY: &str = "globalWhiteAddrs";
        refuse_leftovers(fields, &[KEY, "aclFileFullPath"])?;
        let parse = |text: &str| split_list(text).map(Addresses::parse).collect();
        let list = given(fields, KEY, Addresses::FORMS, parse)?.ok_or_else(|| missing(KEY))?;
        let path = filled(fields, "aclFileFullPath", "a path", |it| Some(it.into()))?;
        Ok(Self(Kind::WhiteList(path, list)))
    }

    /// `main` is added at the end if it is needed and does not exist.
    pub(super) fn apply(&self, files: &mut Files, main: &Path) -> Result<(), AclError> {
        let refuse = |problem: &str| Err(AclError(problem.to_owned()));
        // The signed text of a send has the one before its first "true", and JSON the other.
        let is_reserved = |c: char| c.is_control() || c == '{';
        match &self.0 {
            Kind::Put(update) => {
                let mut entries = files.0.iter_mut().flat_map(|(_, file)| &mut file.accounts);
                match entries.find(|entry| entry.access_key == update.access_key) {
                    Some(entry) => update.apply(entry),
                    None if update.secret_key.is_none() => return Err(missing("secretKey")),
                    None if update.access_key.contains(is_reserved) => {
                        return refuse("a new accessKey must have no control character and no {");
                    }
                    None => {
                        let mut entry = Entry::default();
                        update.apply(&mut entry);
                        file_at(files, main).accounts.push(entry);
                    }
                }
            }
            Kind::Delete(name) if files.accounts().all(|it| it.access_key != *name) => {
                return refuse("no account has this access key");
            }
            // From every file, or a second definition would take the first one's place.
            Kind::Delete(name) => (files.0.iter_mut())
                .for_each(|(_, file)| file.accounts.retain(|it| it.access_key != *name)),
            Kind::WhiteList(path, white_list) => {
                let path = path.as_deref().unwrap_or(main);
                if path != main && files.0.iter().all(|(known, _)| known != path) {
                    return refuse("aclFileFullPath is not one of this broker's ACL files");
                }
                file_at(files, path).white_list = white_list.clone();
            }
        }
        Ok(())
    }
}

/// Completes "an admin has ...", for the log.
impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Kind::Put(update) => write!(f, "set the account {:?}", excerpt(&update.access_key)),
            Kind::Delete(name) => write!(f, "deleted the account {:?}", excerpt(name)),
            Kind::WhiteList(_, list) => {
                let list = Vec::from_iter(list.iter().map(Addresses::as_str)).join(",");
                write!(f, "set a global white list to {:?}", excerpt(&list))
            }
        }
    }
}

impl Update {
    fn apply(&self, entry: &mut Entry) {
        fn set<T: Clone>(place: &mut T, value: &Option<T>) {
            if let Some(value) = value {
                place.clone_from(value);
            }
        }
        entry.access_key = self.access_key.clone();
        set(&mut entry.secret_key, &self.secret_key);
        set(&mut entry.white_list, &self.white_list);
        set(&mut entry.is_admin, &self.is_admin);
        entry.default_topic_perm = self.default_topic_perm.or(entry.default_topic_perm);
        entry.default_group_perm = self.default_group_perm.or(entry.default_group_perm);
        set(&mut entry.topic_perms, &self.topic_perms);
        set(&mut entry.group_perms, &self.group_perms);
    }
}

fn file_at<'a>(files: &'a mut Files, path: &Path) -> &'a mut AclFile {
    let place = files.0.iter().position(|(known, _)| known == path);
    let place = place.unwrap_or_else(|| {
        files.0.push((path.to_owned(), AclFile::default()));
        files.0.len() - 1
    });
    &mut files.0[place].1
}

/// Refuses any text outside the `known` fields.
fn refuse_leftovers(fields: &Fields<'_>, known: &[&str]) -> Result<(), AclError> {
    let mut filled = fields.iter().filter(|(_, value)| !value.is_empty());
    match filled.find(|(key, _)| !known.contains(&&**key)) {
        Some((key, _)) => Err(AclError(format!(
            "this request takes no field {:?}",
            excerpt(key)
        ))),
        None => Ok(()),
    }
}

fn field<'a>(fields: &'a Fields<'_>, key: &str) -> Option<&'a str> {
    let found = fields.iter().rfind(|(name, _)| name == key);
    found.map(|(_, value)| &**value)
}

/// A field, if the request has it. `expected` says what `parse` takes.
fn given<T>(
    fields: &Fields<'_>,
    key: &str,
    expected: &str,
    parse: impl FnOnce(&str) -> Option<T>,
) -> Result<Option<T>, AclError> {
    let invalid = || AclError(format!("{key} must be {expected}"));
    let value = field(fields, key);
    value.map(|it| parse(it).ok_or_else(invalid)).transpose()
}

/// Like [`given`], where an empty value counts as none.
fn filled<T>(
    fields: &Fields<'_>,
    key: &str,
    expected: &str,
    parse: impl FnOnce(&str) -> Option<T>,
) -> Result<Option<T>, AclError> {
    match field(fields, key).is_some_and(str::is_empty) {
        true => Ok(None),
        false => given(fields, key, expected, parse),
    }
}

fn missing(key: &str) -> AclError {
    AclError(format!("the request needs {key}"))
}
