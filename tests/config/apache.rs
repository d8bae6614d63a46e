//! The files, start lines and addresses that Apache RocketMQ runs with.

use std::fs;
use std::path::Path;

use corestage::config::{Loaded, Note, Sources};

use crate::{common, load, sources, with_assignments};

/// Whether `corestage ARGUMENTS -p` succeeds, what it prints, and what it logs.
fn print(home: &Path, arguments: &str) -> (bool, String, String) {
    let mut command = common::corestage(home);
    command.env("STORES", "/stores").args(arguments.split(' '));
    let output = command.arg("-p").output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (
        output.status.success(),
        text(output.stdout),
        text(output.stderr),
    )
}

#[track_caller]
fn assert_prints(home: &Path, arguments: &str, line: &str, logged: &str) {
    let (is_valid, config, log) = print(home, arguments);
    assert!(is_valid && log.contains(logged), "{arguments}: {log}");
    assert!(config.lines().any(|it| it == line), "{arguments}: {config}");
}

#[test]
fn the_file_that_apache_rewrites_loads_and_opens_nothing() {
    let rewritten = "bindAddress=0.0.0.0\nmetricsExporterType=DISABLE\nmetricsPromExporterHost=\n\
        metricsPromExporterPort=5557\nmetricsLabel=\nmessageStorePlugIn=\ncontrollerAddr=\n\
        timerRocksDBEnable=false\nenableLiteEventMode=true\nwriteWithoutMmap=false\nminLiteTTl=900000\n\
        enableTransparentRetry=true\nuseSeparateStorePathForRocksdbCQ=false\nuseTLS=false";
    let Loaded { config, notes } = load(rewritten).unwrap();
    assert!(matches!(&notes[..], [Note::Info(_)]), "{notes:?}");
    assert!(config.metrics_prom_exporter_host.is_loopback());
    // A master and its slave on one machine both have that port in their files.
    assert!(!config.metrics_port_is_configured());
}

#[test]
fn the_exporter_type_decides_whether_the_http_port_may_leave_loopback() {
    for (exporter, key, host, warnings) in [
        ("DISABLE", "bindAddress", "127.0.0.1", 0),
        ("DISABLE", "metricsPromExporterHost", "127.0.0.1", 1),
        ("OTLP_GRPC", "bindAddress", "127.0.0.1", 1),
        ("LOG", "metricsPromExporterHost", "0.0.0.0", 1),
        ("PROM", "bindAddress", "0.0.0.0", 0),
        ("2", "metricsPromExporterHost", "0.0.0.0", 0),
        ("", "bindAddress", "0.0.0.0", 0),
    ] {
        let lines = [
            format!("metricsExporterType={exporter}"),
            format!("{key}=0.0.0.0"),
        ];
        let Loaded { config, notes } = load(lines.join("\n")).unwrap();
        let found = config.metrics_prom_exporter_host.to_string();
        assert_eq!((&*found, notes.len()), (host, warnings), "{lines:?}");
        let namesrv = with_assignments(&[&lines[0], &lines[1]]).load_namesrv();
        assert_eq!(
            namesrv
                .unwrap()
                .config
                .metrics_prom_exporter_host
                .to_string(),
            host
        );
    }
}

#[test]
fn values_are_read_as_they_are_meant() {
    let dir = common::scratch_dir();
    let in_home = format!("storePathRootDir={}/store", dir.path().display());
    for (text, line) in [
        ("diskMaxUsedSpaceRatio=80%", "diskMaxUsedSpaceRatio=80"),
        (
            "brokerIP2=${brokerIP1}\nbrokerIP1=127.0.0.9",
            "brokerIP2=127.0.0.9",
        ),
        (
            "bindAddress=127.0.0.8\nbrokerIP2=${brokerIP1}",
            "brokerIP2=127.0.0.8",
        ),
        (
            "brokerIP1=127.0.0.7\nnamesrvAddr=${brokerIP1}:1",
            "namesrvAddr=127.0.0.7:1",
        ),
        ("storePathRootDir=${user.home}/store", &in_home),
        ("storePathRootDir=$HOME/store", &in_home),
        (
            "storePathRootDir=${STORES}/a\nstorePathCommitLog=${storePathRootDir}/log",
            "storePathCommitLog=/stores/a/log",
        ),
        ("rocketmqHome=${STORES}", "rocketmqHome=/stores"),
        ("brokerName=${STORES}", "brokerName=${STORES}"),
        (
            "rmqAddressServerDomain=localhost:1",
            "rocketmq.namesrv.domain=localhost:1",
        ),
        (
            "namesrvAddr=::1:1;[::1]:1;:2;http://h:3;",
            "namesrvAddr=[::1]:1;127.0.0.1:2;h:3",
        ),
        (
            "haMasterAddress=0:0:0:0:0:0:0:1:5",
            "haMasterAddress=[::1]:5",
        ),
        ("dLegerPeers=n0-::1:5", "dLegerPeers=n0-[::1]:5"),
        ("brokerIP1=[fd00:0:0:0:0:0:0:2%eth0]", "brokerIP1=fd00::2"),
        ("brokerIP1=0.0.0.0", "brokerIP1=127.0.0.1"),
        ("bindAddress=[::1]", "bindAddress=::1"),
        ("bindAddress=LOCALHOST", "bindAddress=127.0.0.1"),
    ] {
        fs::write(dir.path().join("b.conf"), text).unwrap();
        assert_prints(dir.path(), "broker -c b.conf", line, "");
    }
}

#[test]
fn a_store_in_a_folder_named_after_a_variable_is_not_left_behind() {
    let dir = common::scratch_dir();
    fs::create_dir_all(dir.path().join("${user.home}/store")).unwrap();
    let (is_valid, _, log) = print(
        dir.path(),
        "broker --set storePathRootDir=${user.home}/store",
    );
    assert!(
        !is_valid && log.contains("/${user.home}/store exists"),
        "{log}"
    );
}

#[test]
fn the_start_lines_of_mqbroker_and_mqnamesrv_work() {
    let dir = common::scratch_dir();
    fs::write(dir.path().join("b.conf"), "listenPort=7\ntraceOn=false").unwrap();
    for (arguments, line, logged) in [
        (
            "broker -n h:1 autoCreateTopicEnable=false",
            "autoCreateTopicEnable=false",
            "Apache RocketMQ ignored it",
        ),
        (
            "broker traceOn=true -c b.conf",
            "traceOn=false",
            "b.conf:2 sets it",
        ),
        ("broker -n h:1 start", "namesrvAddr=h:1", "word 1"),
        (
            "broker -n h:1 -n h:2",
            "namesrvAddr=h:1",
            "only the first -n",
        ),
        ("broker -n \"h:1;h:2\"", "namesrvAddr=h:1;h:2", ""),
        ("broker -namesrvAddr h:1", "namesrvAddr=h:1", ""),
        ("broker --namesrv=h:1", "namesrvAddr=h:1", ""),
        (
            "broker -c absent -configFile b.conf",
            "listenPort=7",
            "only the last -c",
        ),
        ("broker -c=b.conf", "listenPort=7", ""),
        (
            "broker --config b.conf --enable-proxy -pc p.json -pm local",
            "grpcServerPort=8081",
            "are not read",
        ),
        (
            "namesrv -n localhost:9876",
            "listenPort=9876",
            "-n has no effect",
        ),
        (
            "namesrv listenPort=8",
            "listenPort=8",
            "Apache RocketMQ ignored it",
        ),
    ] {
        assert_prints(dir.path(), arguments, line, logged);
    }
    let important = common::corestage(dir.path())
        .args(["broker", "-m"])
        .output();
    assert!(important.unwrap().stdout.starts_with(b"brokerClusterName="));

    for (arguments, logged) in [
        ("broker b.conf", "write -c before it"),
        ("broker aclEnabled=true", "nearly aclEnable"),
        ("borker", "unrecognized subcommand"),
    ] {
        let (is_valid, _, log) = print(dir.path(), arguments);
        assert!(!is_valid && log.contains(logged), "{log}");
    }
}

#[test]
fn a_broker_finds_its_name_servers_and_accounts_among_the_options_for_the_jvm() {
    let options = "'-Drocketmq.acl.plain.file=own.yml -Drocketmq.namesrv.addr=jvm:1'";
    let mut sources = Sources {
        java_options: vec![("JAVA_OPT_EXT", options.into())],
        ..Sources::default()
    };
    let (_, trial) = sources.load_serve().unwrap().config;
    assert_eq!(trial.namesrv_addr, ["127.0.0.1:9876"]);
    sources.namesrv_addr_variable = Some("variable:1".into());
    let broker = sources.load_broker().unwrap().config;
    assert_eq!(broker.namesrv_addr, ["jvm:1"]);
    assert_eq!(broker.acl_file, "own.yml");
}

fn with_java_options(dir: &Path, text: &str, options: &str) -> Sources {
    Sources {
        java_options: vec![("JAVA_OPT", options.into())],
        ..sources(dir, text)
    }
}

#[test]
fn the_acl_file_of_the_jvm_lies_below_the_home_of_the_jvm_and_must_exist() {
    let dir = common::scratch_dir();
    let home = dir.path();
    fs::create_dir_all(home.join("conf/acl")).unwrap();
    for file in ["conf/own.yml", "conf/acl/other.yml"] {
        fs::write(home.join(file), "globalWhiteRemoteAddresses: [127.0.0.1]").unwrap();
    }
    let files = |file: &str| {
        let options = format!(
            "-Drocketmq.home.dir={} -Drocketmq.acl.plain.file={file}",
            home.display()
        );
        let sources = with_java_options(home, "aclEnable=true\nrocketmqHome=/nowhere", &options);
        let config = sources.load_broker().unwrap().config;
        let loaded = corestage::auth::Security::load(&config, Default::default());
        loaded.map(|(it, _)| it.acl.unwrap().files().versions().count())
    };
    assert_eq!(files("/conf/own.yml").unwrap(), 2);
    assert_eq!(files("/conf/plain_acl.yml").unwrap(), 1);
    let error = files("conf/absent.yml").unwrap_err().to_string();
    assert!(
        error.contains("conf/absent.yml, which does not exist"),
        "{error}"
    );
}

#[test]
fn the_disk_ratios_of_the_jvm_are_fractions_between_the_file_and_the_flags() {
    let dir = common::scratch_dir();
    let with = |warning: &str| {
        let options = format!(
            "-Drocketmq.broker.diskSpaceWarningLevelRatio={warning} -Drocketmq.broker.diskSpaceCleanForciblyRatio=0.57"
        );
        with_java_options(dir.path(), "diskSpaceWarningLevelRatio=80", &options)
    };
    let ratios = |sources: Sources| {
        let Loaded { config, notes } = sources.load_broker().unwrap();
        (
            config.disk_space_warning_level_ratio,
            config.disk_space_clean_forcibly_ratio,
            notes.len(),
        )
    };
    assert_eq!(ratios(with("0.98")), (98, 57, 1));
    assert_eq!(ratios(with("")), (80, 57, 0));
    let assignments = vec!["diskSpaceCleanForciblyRatio=60".into()];
    assert_eq!(
        ratios(Sources {
            assignments,
            ..with(".8")
        }),
        (80, 60, 0)
    );
    for wrong in ["90", "0", "NaN", "most"] {
        let error = with(wrong).load_broker().unwrap_err().to_string();
        assert!(
            error.contains("rocketmq.broker.diskSpaceWarningLevelRatio cannot be"),
            "{error}"
        );
    }
}

#[test]
fn a_key_on_the_black_list_does_not_change_over_the_wire() {
    let sources =
        with_assignments(&["configBlackList=fileReservedTime;orderMessageEnable;brokerConfigPath"]);
    let (namesrv, broker) = sources.load_serve().unwrap().config;
    for error in [
        broker
            .with_tunables(b"traceOn=false\nfileReservedTime=1")
            .unwrap_err(),
        namesrv
            .with_tunables(b"orderMessageEnable=true")
            .unwrap_err(),
    ] {
        assert!(
            error.to_string().contains("is in configBlackList"),
            "{error}"
        );
    }
    assert!(broker.with_tunables(b"configBlackList=").is_err());
    assert!(!broker.with_tunables(b"traceOn=false").unwrap().trace_on);
}

#[test]
fn a_raft_member_refuses_a_log_path_that_it_would_not_use() {
    let member = "enableDLegerCommitLog=true\ndLegerPeers=n0-127.0.0.1:5\ndLegerSelfId=n0";
    let error = load(format!("{member}\nstorePathDLedgerCommitLog=/big")).unwrap_err();
    assert!(
        error.to_string().contains("use storePathCommitLog"),
        "{error}"
    );
    load(format!("{member}\nstorePathDLedgerCommitLog=")).unwrap();
    load("storePathDLedgerCommitLog=/big").unwrap();
}

#[test]
fn a_character_that_java_escapes_in_two_halves_is_read() {
    let lines = [
        r"brokerName=a\uD83D\ude00\u0062\u0063",
        r"rocketmqHome=/\\uD83D\\uDE00\\\uD83D\uDE00",
    ];
    let config = load(lines.join("\n")).unwrap().config;
    assert_eq!(config.broker_name, "a😀bc");
    assert_eq!(config.rocketmq_home, r"/\uD83D\uDE00\😀");
    assert!(
        config
            .to_properties()
            .contains(r"brokerName=a\uD83D\uDE00bc")
    );
    for broken in [
        r"\uD83D",
        r"\uDE00\uD83D",
        r"\\uD83D\uDE00",
        r"\uD83D\uDE0é",
    ] {
        assert!(
            load(format!("productEnvName={broken}")).is_err(),
            "{broken}"
        );
    }
}

#[test]
fn utf16_without_a_byte_order_mark_is_named_as_the_cause() {
    let dir = common::scratch_dir();
    for bytes in [u16::to_le_bytes, u16::to_be_bytes] {
        let content = Vec::from_iter("# 中文\nbrokerName=a".encode_utf16().flat_map(bytes));
        fs::write(dir.path().join("b.conf"), content).unwrap();
        let (is_valid, _, log) = print(dir.path(), "broker -c b.conf");
        assert!(
            !is_valid && log.contains("UTF-16 without a byte order mark"),
            "{log}"
        );
    }
}
