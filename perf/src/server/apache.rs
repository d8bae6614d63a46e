//! Apache RocketMQ's servers, from Maven Central.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::layout::{ACCESS_KEY, SECRET_KEY};
use super::{Layout, Role, Topology};

const VERSION: &str = "4.9.7";
const PROXY_CLASS: &str = "org.apache.rocketmq.proxy.ProxyStartup";
const BUILD_CLASSPATH: &str =
    "org.apache.maven.plugins:maven-dependency-plugin:3.6.1:build-classpath";

/// The collector's settings are those of Apache's start script. The heap is ample for one core.
const BROKER_FLAGS: &[&str] = &[
    "-Xms2g",
    "-Xmx2g",
    "-XX:+UseG1GC",
    "-XX:G1HeapRegionSize=16m",
    "-XX:G1ReservePercent=25",
    "-XX:InitiatingHeapOccupancyPercent=30",
    "-XX:SoftRefLRUPolicyMSPerMB=0",
    "-XX:-OmitStackTraceInFastThrow",
    "-XX:MaxDirectMemorySize=15g",
    "-XX:-UseLargePages",
];
const NAME_SERVER_FLAGS: &[&str] = &["-Xmx512m"];
/// RocketMQ 4.9 reaches into the JDK to unmap files.
const OPENED_PACKAGES: [&str; 3] = ["java.nio", "sun.nio.ch", "jdk.internal.ref"];

/// Without the longer timeouts the broker sheds load at each stall, which a producer sees as errors.
const BROKER_SETTINGS: [&str; 6] = [
    "brokerIP2=127.0.0.1",
    // A slave that starts before its master finds it when it next registers.
    "registerNameServerPeriod=10000",
    "syncFlushTimeout=60000",
    "slaveTimeout=30000",
    "waitTimeMillsInSendQueue=60000",
    "osPageCacheBusyTimeOutMills=60000",
];

pub struct Apache {
    version: String,
    classpath: String,
}

impl Apache {
    pub fn fetch() -> Result<Self> {
        Self::fetch_version(VERSION)
    }

    pub fn fetch_version(version: &str) -> Result<Self> {
        let directory = tempfile::tempdir()?;
        fs::write(
            directory.path().join("pom.xml"),
            include_str!("../../apache/pom.xml"),
        )?;
        let output = Command::new("mvn")
            .current_dir(&directory)
            .args(["-B", "-q", BUILD_CLASSPATH, "-Dmdep.outputFile=classpath"])
            .arg(format!("-Drocketmq.version={version}"))
            .args((!version.starts_with("4.")).then_some("-Pproxy"))
            .output()
            .context("cannot run mvn; install Maven and Java 17")?;
        ensure!(
            output.status.success(),
            "Maven could not fetch Apache RocketMQ {version}:\n{}{}",
            String::from_utf8_lossy(&output.stdout),
            String::from_utf8_lossy(&output.stderr)
        );
        Ok(Self {
            version: version.into(),
            classpath: fs::read_to_string(directory.path().join("classpath"))?,
        })
    }

    /// Runs `java` with the servers' libraries, which include the client.
    pub fn java(&self, home: &Path) -> Command {
        let mut command = Command::new("java");
        let opens = OPENED_PACKAGES.map(|it| format!("--add-opens=java.base/{it}=ALL-UNNAMED"));
        command
            .args(opens)
            .args(
                ["user.home", "rocketmq.home.dir"].map(|key| format!("-D{key}={}", home.display())),
            )
            .args(["-cp", self.classpath.trim()]);
        command
    }

    pub(super) fn is_4(&self) -> bool {
        self.version.starts_with("4.")
    }

    /// What only this version of the broker needs for `layout`.
    fn broker_settings(&self, layout: &Layout, conf: &Path) -> Result<Vec<String>> {
        const AUTH: &str = "org.apache.rocketmq.auth";
        let mut settings = BROKER_SETTINGS.map(String::from).to_vec();
        // By default a SYNC_MASTER of version 5 waits for no slave.
        if layout.topology == Topology::MasterAndSlave && !self.is_4() {
            settings.extend(["totalReplicas=2".into(), "inSyncReplicas=2".into()]);
        }
        if layout.acl && self.is_4() {
            Layout::write_accounts(conf)?;
            settings.push("aclEnable=true".into());
        } else if layout.acl {
            let user = serde_json::json!({ "username": ACCESS_KEY, "password": *SECRET_KEY });
            settings.extend([
                "authenticationEnabled=true".into(),
                "authorizationEnabled=true".into(),
                format!("authenticationMetadataProvider={AUTH}.authentication.provider.LocalAuthenticationMetadataProvider"),
                format!("authorizationMetadataProvider={AUTH}.authorization.provider.LocalAuthorizationMetadataProvider"),
                format!("initAuthenticationUser={user}"),
            ]);
        }
        Ok(settings)
    }

    /// Makes `home` both the server's installation and its user's home, so that it writes nowhere else.
    pub(super) fn command(
        &self,
        role: Role,
        home: &Path,
        layout: &Layout,
        settings: &[String],
    ) -> Result<Command> {
        let conf = home.join("conf");
        let (flags, properties, mut own_settings, main_class) = match role {
            Role::NameServer => (
                NAME_SERVER_FLAGS,
                Vec::new(),
                Vec::new(),
                "org.apache.rocketmq.namesrv.NamesrvStartup",
            ),
            Role::Broker => (
                BROKER_FLAGS,
                layout.write_tls(&conf)?,
                self.broker_settings(layout, &conf)?,
                "org.apache.rocketmq.broker.BrokerStartup",
            ),
        };
        // Version 4 does not know the key, and listens on every interface.
        own_settings.push("bindAddress=127.0.0.1".into());
        let mut logging = include_str!("../../apache/logback.xml").to_owned();
        if !self.is_4() {
            logging = logging.replace("ch.qos.", "org.apache.rocketmq.logging.ch.qos.");
        }
        let logging_file = conf.join(format!("logback_{}.xml", role.name()));
        fs::write(&logging_file, logging)?;
        let settings_file = conf.join(role.name()).with_extension("conf");
        fs::write(
            &settings_file,
            format!("{}\n{}\n", own_settings.join("\n"), settings.join("\n")),
        )?;

        let mut command = self.java(home);
        command
            .args(flags)
            .args(properties.iter().map(|property| format!("-D{property}")))
            .arg(format!(
                "-Drmq.logback.configurationFile={}",
                logging_file.display()
            ));
        match role {
            Role::Broker if layout.grpc => command
                .args([PROXY_CLASS, "-pm", "local", "-pc"])
                .arg(write_proxy_config(&conf, settings)?)
                .arg("-bc"),
            _ => command.args([main_class, "-c"]),
        };
        command.arg(settings_file);
        Ok(command)
    }
}

/// The proxy takes the keys that it knows from the broker's settings.
fn write_proxy_config(conf: &Path, settings: &[String]) -> Result<PathBuf> {
    let pairs = settings.iter().filter_map(|it| it.split_once('='));
    let mut config = BTreeMap::from_iter(pairs);
    config.insert("localServeAddr", "127.0.0.1");
    let path = conf.join("rmq-proxy.json");
    fs::write(&path, serde_json::to_vec(&config)?)?;
    Ok(path)
}
