//! A typing mistake in a key that guards data or access.

use corestage::config::{ConfigError, Note, Sources, reference_tables};

use crate::{load, with_assignments};

fn meant<T>(outcome: Result<T, ConfigError>) -> Option<&'static str> {
    match outcome {
        Err(ConfigError::NearMiss { meant, .. }) => Some(meant),
        Err(other) => panic!("{other}"),
        Ok(_) => None,
    }
}

#[test]
fn it_stops_the_start_and_names_both_keys() {
    for (line, key) in [
        ("aclEnabled=true", "aclEnable"),
        ("flushDisktype=SYNC_FLUSH", "flushDiskType"),
        ("FLUSHDISKTPYE=nonsense", "flushDiskType"),
        ("brokerRoll=SYNC_MASTER", "brokerRole"),
        ("enableDLedgerCommitLog=true", "enableDLegerCommitLog"),
        ("replicationSecrets=open sesame", "replicationSecret"),
        ("fileReserveTime=720", "fileReservedTime"),
        ("storePathCommitLogs=/data", "storePathCommitLog"),
        ("bindAdress=127.0.0.1", "bindAddress"),
        ("tls.server.Mode=enforcing", "tls.server.mode"),
        ("useSSL=true", "useTLS"),
        ("authenticationEnable=true", "authenticationEnabled"),
    ] {
        let text = load(line).unwrap_err().to_string();
        let written = line.split('=').next().unwrap();
        for word in ["broker.conf:3", written, key] {
            assert!(text.contains(word), "{text}");
        }
        assert!(!text.contains("sesame"), "{text}");
    }
}

#[test]
fn every_key_of_the_guarded_sections_counts() {
    let tables = reference_tables();
    for section in ["Retention", "Monitoring", "Access control", "TLS"] {
        let (_, rows) = tables.split_once(&format!("### {section}\n")).unwrap();
        let rows = rows.split("###").next().unwrap().lines();
        let keys = rows.filter_map(|row| row.strip_prefix("| `")?.split('`').next());
        let keys = Vec::from_iter(keys.filter(|key| !key.starts_with("log")));
        assert!(keys.len() >= 3, "{section}");
        for key in keys {
            assert_eq!(meant(load(format!("{}=7", key.to_uppercase()))), Some(key));
        }
    }
}

#[test]
fn it_only_warns_where_nothing_is_lost() {
    for text in [
        "aclEnabled=FALSE",
        "aclEnabled=true\naclEnable=false",
        "diskMaxUsedSpaceRation=75%",
        "bindAdress=0.0.0.0",
        "authenticationEnable=false",
        "aclIsEnabled=true",
        "brokerIP=10.0.0.1",
        "loglevel=debug",
        "autoCreateTopicEnabled=false",
    ] {
        let notes = load(text).unwrap().notes;
        let is_named = matches!(&notes[..], [Note::Warning(it)] if it.contains("unknown key"));
        assert!(is_named, "{text}: {notes:?}");
    }
}

#[test]
fn each_command_guards_its_own_keys_with_its_own_defaults() {
    let serve = |line| meant(with_assignments(&[line]).load_serve());
    assert_eq!(serve("bindAdress=127.0.0.1"), None);
    assert_eq!(serve("bindAdress=0.0.0.0"), Some("bindAddress"));
    assert_eq!(serve("namesrvListenport=1"), Some("namesrvListenPort"));

    let namesrv = |line| meant(with_assignments(&[line]).load_namesrv());
    assert_eq!(namesrv("listenport=1"), Some("listenPort"));
    assert_eq!(namesrv("kvconfigPath=/kv"), Some("kvConfigPath"));
    assert_eq!(namesrv("aclEnabled=true"), None);
    // A broker's key, two letters from listenPort.
    assert_eq!(namesrv("haListenPort=1"), None);

    let client = Sources {
        java_options: vec![("JAVA_OPT", "-Dtls.enabled=true".into())],
        ..Sources::default()
    };
    assert_eq!(meant(client.load_client()), Some("tls.enable"));
}
