//! Where the settings come from, and what is said about them.

use std::fs;
use std::process::Command;

use corestage::config::{ClientAuth, ConfigError, Loaded, Note, Sources, TlsConfig, TlsMode};
use corestage::protocol::{Request, RequestCode};

use crate::common::{Node, scratch_dir};
use crate::{dial, fixture, is_served, skip};

/// `file` is the content of the TLS file, which the JVM's options name.
fn load(java: &str, file: &str, ordinary: &str) -> Result<Loaded<TlsConfig>, ConfigError> {
    let dir = scratch_dir();
    let path = dir.path().join("tls.properties");
    fs::write(
        &path,
        format!("tls.server.handshakeTimeoutMillis=1\n{file}"),
    )
    .unwrap();
    let sources = Sources {
        java_options: vec![
            (
                "JAVA_OPT",
                format!("-Xmx1g -Dtls.config.file={} -Dother=1", path.display()),
            ),
            ("JAVA_OPT_EXT", java.to_owned()),
        ],
        assignments: ordinary.split_whitespace().map(str::to_owned).collect(),
        ..Sources::default()
    };
    let Loaded { config, notes } = sources.load_namesrv()?;
    let config = config.tls().clone();
    Ok(Loaded { config, notes })
}

#[test]
fn the_sources_rank_as_in_rocketmq_with_ordinary_keys_on_top() {
    let java = "-Dtls.server.mode=enforcing -Dtls.server.need.client.auth=none";
    let file = "tls.server.mode=disabled\ntls.server.authClient=false\ntls.server.need.client.auth=require   ";
    let config = load(java, file, "").unwrap().config;
    assert_eq!(
        (config.mode, config.need_client_auth),
        (TlsMode::Enforcing, ClientAuth::Require)
    );
    let ordinary = "tls.server.mode=permissive tls.server.need.client.auth=optional";
    let config = load(java, file, ordinary).unwrap().config;
    assert_eq!(
        (config.mode, config.need_client_auth),
        (TlsMode::Permissive, ClientAuth::Optional)
    );
    assert_eq!(load("", file, "").unwrap().config.mode, TlsMode::Disabled);
}

#[test]
fn a_broker_dials_with_tls_when_it_enforces_it_or_is_told_to() {
    for (java, ordinary, name_servers, replicas) in [
        ("", "", false, false),
        ("\"-Dtls.enable=true\"", "", true, true),
        ("-Dtls.enable=true", "useTLS=false", false, false),
        (
            "-Dtls.enable=true -Dtls.server.mode=disabled",
            "",
            true,
            false,
        ),
        ("-Dtls.server.mode=enforcing", "", true, true),
        ("-Dtls.client.trustCertPath=a.pem", "", true, true),
        (
            "-Dtls.server.mode=enforcing -Dtls.enable=false",
            "",
            false,
            true,
        ),
    ] {
        let config = load(java, "", ordinary).unwrap().config;
        assert_eq!(
            (config.use_tls, config.dials_replicas_securely()),
            (name_servers, replicas),
            "{java} {ordinary}"
        );
    }
}

#[test]
fn a_setting_that_cannot_work_stops_start_up() {
    for ordinary in [
        "tls.server.mode=enforce",
        "tls.server.need.client.auth=required",
        "tls.config.file=/nowhere/tls.properties",
        "tls.server.certPath=a.pem",
        "tls.server.keyPath=a.key",
        "tls.test.mode.enable=false",
        "tls.server.trustCertPath=a.pem",
        "tls.server.authClient=true tls.server.need.client.auth=require",
        "tls.server.need.client.auth=require",
        "tls.enable=true tls.client.authServer=true",
        "tls.enable=true tls.client.certPath=a.pem",
        "tls.enable=true tls.client.verifyHostname=true",
    ] {
        assert!(load("", "", ordinary).is_err(), "{ordinary}");
    }
}

#[test]
fn a_setting_that_protects_less_than_it_seems_to_is_named() {
    assert_eq!(load("", "", "").unwrap().notes, []);
    for (java, file, expected) in [
        (
            "-Dorg.apache.rocketmq.remoting.ssl.mode=enforcing",
            "",
            "set tls.server.mode",
        ),
        (
            "-Dtls.server.Mode=permissive",
            "",
            "nearest known key is tls.server.mode",
        ),
        ("", "listenPort=1", "tls.properties:2: this line is ignored"),
        (
            "-Dtls.test.mode.enable=true",
            "tls.server.certPath=a.pem",
            "are not used",
        ),
        (
            "-Dtls.server.mode=permissive",
            "tls.server.need.client.auth=require\ntls.server.trustCertPath=a.pem",
            "if it connects without TLS",
        ),
        ("", "tls.server.authClient=true", "has no effect"),
        (
            "-Dtls.server.need.client.auth=none",
            "tls.server.trustCertPath=a.pem",
            "has no effect",
        ),
        (
            "-Dtls.enable=true",
            "tls.client.trustCertPath=a.pem\ntls.client.authServer=false",
            "outranks tls.client.authServer=false",
        ),
    ] {
        let notes = load(java, file, "").unwrap().notes;
        let says = |note: &Note| matches!(note, Note::Warning(text) if text.contains(expected));
        assert!(notes.iter().any(says), "{expected}: {notes:?}");
    }
}

#[test]
fn a_setting_that_is_outranked_is_named() {
    for (java, ordinary, expected) in [
        ("-Dtls.enable=true", "useTLS=false", "remove useTLS"),
        (
            "-Dtls.server.mode=enforcing",
            "tls.server.mode=permissive",
            "which wins",
        ),
    ] {
        let notes = load(java, "", ordinary).unwrap().notes;
        assert!(format!("{notes:?}").contains(expected), "{notes:?}");
    }
}

#[test]
fn a_printed_config_pins_no_default() {
    let printed = Node::serve().command().arg("-p").output().unwrap().stdout;
    let printed = String::from_utf8(printed).unwrap();
    assert!(printed.contains("\nlistenPort="), "{printed}");
    assert!(
        !printed.contains("\ntls.") && !printed.contains("useTLS"),
        "{printed}"
    );
}

#[test]
fn a_rocketmq_set_up_works_and_its_passwords_are_never_shown() {
    let mut node = Node::serve().set("logLevel", "trace");
    let (path, mut content) = (
        node.dir().join("tls.properties"),
        "tls.test.mode.enable=false\n".to_owned(),
    );
    for side in ["server", "client"] {
        content += &format!(
            "tls.{side}.keyPath={0}.key\ntls.{side}.keyPassword=123456\ntls.{side}.certPath={0}.pem\ntls.{side}.trustCertPath={1}\n",
            fixture(side),
            fixture("ca.pem"),
        );
    }
    content += "tls.server.need.client.auth=require\ntls.server.authClient=true\ntls.client.authServer=true\n";
    fs::write(&path, content).unwrap();
    let command = |node: &Node| {
        let mut command = node.command();
        command.env("JAVA_OPT", "-server -Dtls.server.mode=enforcing");
        command.env(
            "JAVA_OPT_EXT",
            format!("-Dtls.config.file={}", path.display()),
        );
        command
    };
    let printed = command(&node).arg("-p").output().unwrap().stdout;
    node.spawn(command(&node));
    node.wait_until_ready();
    node.wait_for_log("registered with the name server");
    assert!(!is_served(dial(node.broker_addr(), &[])));

    let (certificate, key) = (fixture("client.pem"), fixture("client-plain.key"));
    let fetch = |address, code| {
        let mut client = dial(address, &[("certPath", &certificate), ("keyPath", &key)]).unwrap();
        client.call_ok(&Request::new(code)).unwrap().body().to_vec()
    };
    let broker = fetch(node.broker_addr(), RequestCode::GET_BROKER_CONFIG);
    let namesrv = fetch(node.namesrv_addr(), RequestCode::GET_NAMESRV_CONFIG);
    for config in [printed, broker, namesrv].map(|it| String::from_utf8(it).unwrap()) {
        assert!(
            config.contains("\ntls.server.mode=enforcing\n")
                && config.contains("\ntls.client.keyPassword=**"),
            "{config}"
        );
        assert!(!config.contains("123456"), "{config}");
    }
    // A line's time may hold any digits.
    let log = node.log();
    let mut messages = log.lines().filter_map(|line| Some(line.split_once(' ')?.1));
    assert!(!messages.any(|it| it.contains("123456")), "{log}");
}

#[test]
fn a_trust_file_beside_a_switch_that_turns_tls_off_stops_whatever_dials() {
    for switch in ["useTLS", "tls.enable"] {
        let off = format!("{switch}=false");
        let sources = Sources {
            assignments: [
                "tls.config.file=/dev/null",
                "tls.client.trustCertPath=a.pem",
                &off,
            ]
            .map(str::to_owned)
            .into(),
            ..Sources::default()
        };
        for error in [
            sources.load_broker().unwrap_err(),
            sources.load_serve().unwrap_err(),
            sources.load_client().unwrap_err(),
        ] {
            assert!(
                error.to_string().contains(&format!("{switch} is false")),
                "{error}"
            );
        }
        sources.load_namesrv().unwrap();
    }
}

#[test]
fn a_typing_mistake_in_the_prefix_stops_start_up() {
    for (java, file) in [
        ("-Dtsl.server.mode=enforcing", ""),
        ("", "tlsserver.mode=enforcing"),
    ] {
        let error = load(java, file, "").unwrap_err().to_string();
        assert!(error.contains("nearly tls.server.mode"), "{error}");
        load(java, file, "tls.server.mode=enforcing").unwrap();
    }
    assert_eq!(
        load("-DuseSSL=true -Duser.home=/h", "", "").unwrap().notes,
        []
    );
    let command = Sources {
        java_options: vec![("JAVA_OPT", "-Dtsl.enable=true".into())],
        ..Sources::default()
    };
    assert!(matches!(
        command.load_client(),
        Err(ConfigError::NearMiss { .. })
    ));
}

#[test]
fn a_choice_of_versions_or_ciphers_stops_start_up_by_name() {
    for key in ["tls.protocols", "tls.ciphers"] {
        let line = format!("{key}=TLSv1.3");
        for outcome in [
            load(&format!("-D{line}"), "", ""),
            load("", &line, ""),
            load("", "", &line),
        ] {
            assert!(
                matches!(outcome, Err(ConfigError::Unsupported { key: named, .. }) if named == key)
            );
        }
        assert_eq!(load("", &format!("{key}="), "").unwrap().notes, []);
    }
}

#[test]
fn a_default_file_that_cannot_be_read_stops_start_up() {
    // The server gets an /etc of its own, with a directory for the file, which not even root can read.
    let script =
        r#"mount -t tmpfs tmpfs /etc && mkdir -p /etc/rocketmq/tls.properties && exec "$@""#;
    let run = |words: &[&str]| {
        let mut command = Command::new("unshare");
        command.args([
            "--user",
            "--map-root-user",
            "--mount",
            "sh",
            "-c",
            script,
            "sh",
        ]);
        command.env_remove("JAVA_OPT").env_remove("JAVA_OPT_EXT");
        command.args(words).output()
    };
    if !run(&["true"]).is_ok_and(|it| it.status.success()) {
        return skip("an unreadable default file is not tested, for want of a mount namespace");
    }
    let output = run(&[env!("CARGO_BIN_EXE_corestage"), "namesrv", "-p"]).unwrap();
    let log = String::from_utf8(output.stderr).unwrap();
    assert!(
        !output.status.success() && log.contains("tls.properties, which cannot be read"),
        "{log}"
    );
}
