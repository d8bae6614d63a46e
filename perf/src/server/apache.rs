//! Apache RocketMQ's servers, from Maven Central.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::Role;

const VERSION: &str = "4.9.4";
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
    "-XX:MaxDirectMemorySize=4g",
];
const NAME_SERVER_FLAGS: &[&str] = &["-Xmx512m"];
/// RocketMQ 4.9 reaches into the JDK to unmap files.
const OPENED_PACKAGES: [&str; 3] = ["java.nio", "sun.nio.ch", "jdk.internal.ref"];

/// Without the last two the broker sheds load at each stall, which a producer sees as errors.
const BROKER_SETTINGS: [&str; 3] = [
    "brokerIP2=127.0.0.1",
    "waitTimeMillsInSendQueue=60000",
    "osPageCacheBusyTimeOutMills=60000",
];

pub struct Apache {
    classpath: String,
}

impl Apache {
    pub fn fetch() -> Result<Self> {
        let directory = tempfile::tempdir()?;
        fs::write(
            directory.path().join("pom.xml"),
            include_str!("../../apache/pom.xml"),
        )?;
        let output = Command::new("mvn")
            .current_dir(&directory)
            .args(["-B", "-q", BUILD_CLASSPATH, "-Dmdep.outputFile=classpath"])
            .arg(format!("-Drocketmq.version={VERSION}"))
            .output()
            .context("cannot run mvn; install Maven and Java 17")?;
        ensure!(
            output.status.success(),
            "Maven could not fetch Apache RocketMQ {VERSION}:\n{}{}",
            String::from_utf8_lossy(&output.stdout),
            String::from_utf8_lossy(&output.stderr)
        );
        Ok(Self {
            classpath: fs::read_to_string(directory.path().join("classpath"))?,
        })
    }

    /// Makes `home` both the server's installation and its user's home, so that it writes nowhere else.
    pub(super) fn command(&self, role: Role, home: &Path, settings: &[String]) -> Result<Command> {
        let (flags, own_settings, main_class) = match role {
            Role::NameServer => (
                NAME_SERVER_FLAGS,
                &[][..],
                "org.apache.rocketmq.namesrv.NamesrvStartup",
            ),
            Role::Broker => (
                BROKER_FLAGS,
                &BROKER_SETTINGS[..],
                "org.apache.rocketmq.broker.BrokerStartup",
            ),
        };
        let conf = home.join("conf");
        fs::create_dir_all(&conf)?;
        fs::write(
            conf.join(format!("logback_{}.xml", role.name())),
            include_str!("../../apache/logback.xml"),
        )?;
        let settings_file = conf.join(role.name()).with_extension("conf");
        fs::write(
            &settings_file,
            format!("{}\n{}\n", own_settings.join("\n"), settings.join("\n")),
        )?;

        let mut command = Command::new("java");
        command
            .args(flags)
            .args(
                OPENED_PACKAGES
                    .map(|package| format!("--add-opens=java.base/{package}=ALL-UNNAMED")),
            )
            .args(
                ["user.home", "rocketmq.home.dir"].map(|key| format!("-D{key}={}", home.display())),
            )
            .args(["-cp", self.classpath.trim(), main_class, "-c"])
            .arg(settings_file);
        Ok(command)
    }
}
