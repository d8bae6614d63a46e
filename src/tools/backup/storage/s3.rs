//! An S3 bucket as a target. The client retries by itself, and runs on the threads that call it.

use std::io;

use futures_lite::StreamExt;
use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey as Key};
use object_store::path::Path;
use object_store::{MultipartUpload, ObjectStore, ObjectStoreExt};
use tokio::runtime::{Builder, Runtime};

use super::{Listed, PART_BYTES, Storage, Writer};
use crate::tls;
use crate::tools::backup::{Error, Result};

/// Settings, the test of their values, and what that asks for.
type Rule = (&'static [Key], fn(&str) -> bool, &'static str);

pub(super) struct Bucket {
    client: AmazonS3,
    prefix: Path,
    runtime: Runtime,
}

struct Parts<'a> {
    bucket: &'a Bucket,
    path: Path,
    unsent: Vec<u8>,
    upload: Option<Box<dyn MultipartUpload>>,
}

impl Bucket {
    pub fn new(place: &str, may_ask_instance_metadata: bool) -> Result<Self> {
        let (_, location) = place.split_once("://").unwrap_or_default();
        if location
            .split('/')
            .next()
            .is_some_and(|it| it.contains('@'))
        {
            return Err(Error::S3Setting(
                "a target takes no credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
                    .to_owned(),
            ));
        }
        let (bucket, prefix) = location.split_once('/').unwrap_or((location, ""));
        let prefix = Path::parse(prefix).ok().filter(|_| !bucket.is_empty());
        let prefix = prefix.ok_or_else(|| Error::NoTarget(place.to_owned()))?;
        let mut builder = checked(AmazonS3Builder::from_env().with_bucket_name(bucket))?;
        if !may_ask_instance_metadata && !has_credentials(&builder) {
            return Err(Error::NoCredentials);
        }
        let endpoints = [Key::Endpoint, Key::S3Endpoint].map(|key| builder.get_config_value(&key));
        if endpoints
            .iter()
            .flatten()
            .any(|it| it.starts_with("http://"))
        {
            builder = builder.with_allow_http(true);
        }
        let _has_one_already = (*tls::provider()).clone().install_default();
        let open = || {
            let runtime = Builder::new_current_thread().enable_all().build()?;
            Ok(Self {
                client: builder.build()?,
                prefix,
                runtime,
            })
        };
        open().map_err(|source| Error::Target {
            action: "use",
            place: place.to_owned(),
            source,
        })
    }

    fn path(&self, name: &str) -> Path {
        self.prefix
            .parts()
            .chain(Path::from(name).parts())
            .collect()
    }
}

/// A secret that was read from a file often ends in a line break. The client panics at what no header or URL can hold.
fn checked(mut builder: AmazonS3Builder) -> Result<AmazonS3Builder> {
    let is_word = |it: &str| it.bytes().all(|byte| byte.is_ascii_graphic());
    let is_name = |it: &str| {
        it.bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte))
    };
    let is_url = |it: &str| {
        reqwest::Url::parse(it).is_ok_and(|url| url.scheme().starts_with("http"))
            && it.parse::<http::Uri>().is_ok()
    };
    let rules: [Rule; 3] = [
        (
            &[Key::AccessKeyId, Key::SecretAccessKey, Key::Token],
            is_word,
            "printable ASCII without spaces",
        ),
        (
            &[Key::Region, Key::Bucket],
            is_name,
            "letters, digits, dots and dashes",
        ),
        (
            &[Key::Endpoint, Key::S3Endpoint, Key::StsEndpoint],
            is_url,
            "a URL that begins with https:// or http://",
        ),
    ];
    for (keys, is_valid, form) in rules {
        for &key in keys {
            match builder.get_config_value(&key).as_deref().map(str::trim) {
                Some(value) if is_valid(value) => builder = builder.with_config(key, value),
                Some(_) => {
                    return Err(Error::S3Setting(format!(
                        "{} must be {form}",
                        key.as_ref().to_uppercase()
                    )));
                }
                None => {}
            }
        }
    }
    let has = |key| builder.get_config_value(&key).is_some();
    if has(Key::Endpoint)
        && has(Key::WebIdentityTokenFile)
        && !has(Key::AccessKeyId)
        && !has(Key::StsEndpoint)
    {
        let problem = "with AWS_ENDPOINT_URL, a web identity also needs AWS_ENDPOINT_URL_STS, or its token would go to Amazon";
        return Err(Error::S3Setting(problem.to_owned()));
    }
    Ok(builder)
}

/// Without any of these, the client would ask the instance metadata service.
fn has_credentials(builder: &AmazonS3Builder) -> bool {
    let has = |key| builder.get_config_value(&key).is_some();
    has(Key::AccessKeyId)
        || has(Key::SecretAccessKey)
        || (has(Key::WebIdentityTokenFile) && has(Key::RoleArn))
        || has(Key::ContainerCredentialsRelativeUri)
        || (has(Key::ContainerCredentialsFullUri) && has(Key::ContainerAuthorizationTokenFile))
}

impl Storage for Bucket {
    fn list(&self, folder: &str) -> io::Result<Vec<Listed>> {
        let (mut objects, mut found) = (self.client.list(Some(&self.path(folder))), Vec::new());
        while let Some(object) = self.runtime.block_on(objects.try_next())? {
            let parts = object
                .location
                .prefix_match(&self.prefix)
                .into_iter()
                .flatten();
            found.push(Listed {
                name: Path::from_iter(parts).into(),
                bytes: object.size,
                modified: object.last_modified.into(),
            });
        }
        Ok(found)
    }

    fn create(&self, name: &str) -> io::Result<Box<dyn Writer + '_>> {
        Ok(Box::new(Parts {
            bucket: self,
            path: self.path(name),
            unsent: Vec::new(),
            upload: None,
        }))
    }

    fn read(&self, name: &str, offset: u64, count: usize) -> io::Result<Vec<u8>> {
        let (path, range) = (self.path(name), offset..offset + count as u64);
        Ok(self
            .runtime
            .block_on(self.client.get_range(&path, range))?
            .into())
    }

    fn delete(&self, name: &str) -> io::Result<()> {
        match self.runtime.block_on(self.client.delete(&self.path(name))) {
            Err(object_store::Error::NotFound { .. }) => Ok(()),
            deleted => Ok(deleted?),
        }
    }
}

impl Parts<'_> {
    fn send_part(&mut self) -> io::Result<()> {
        let Bucket {
            client, runtime, ..
        } = self.bucket;
        let upload = match &mut self.upload {
            Some(upload) => upload,
            none => none.insert(runtime.block_on(client.put_multipart(&self.path))?),
        };
        Ok(runtime.block_on(upload.put_part(std::mem::take(&mut self.unsent).into()))?)
    }
}

impl Writer for Parts<'_> {
    /// Some stores demand that all parts but the last have one size.
    fn write(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            if self.unsent.len() == PART_BYTES {
                self.send_part()?;
                self.unsent.reserve_exact(PART_BYTES);
            }
            let fitting;
            (fitting, bytes) = bytes.split_at(bytes.len().min(PART_BYTES - self.unsent.len()));
            self.unsent.extend_from_slice(fitting);
        }
        Ok(())
    }

    fn finish(&mut self) -> io::Result<()> {
        let Bucket {
            client, runtime, ..
        } = self.bucket;
        if self.upload.is_some() {
            self.send_part()?;
        }
        match &mut self.upload {
            Some(upload) => runtime.block_on(upload.complete())?,
            None => {
                runtime.block_on(client.put(&self.path, std::mem::take(&mut self.unsent).into()))?
            }
        };
        self.upload = None;
        Ok(())
    }
}

impl Drop for Parts<'_> {
    fn drop(&mut self) {
        if let Some(upload) = &mut self.upload {
            let _is_left_to_a_lifecycle_rule = self.bucket.runtime.block_on(upload.abort());
        }
    }
}
