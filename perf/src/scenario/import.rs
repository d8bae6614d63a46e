//! `corestage import` of a store in Apache's layout, beside a plain copy of that store.
//!
//! Both start with none of the source in the page cache, and end with all that they wrote on the disk.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::num::NonZeroU32;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::Args;
use corestage_shards::record::{self, Record};
use corestage_shards::{PhysicalOffset, QueueId, QueueOffset, Timestamp};

use super::{BODY_BYTES, MEMORY_MIB, QUEUES_PER_TOPIC};
use crate::latency::{median, peak};
use crate::report::{MIB, Report, Target};
use crate::server::{Pid, drop_cached_pages};

const TOPIC: &str = "import";
/// Apache's default sizes.
const LOG_FILE_BYTES: u64 = 1 << 30;
const QUEUE_FILE_ROWS: u64 = 300_000;
const ROW_BYTES: u64 = 20;
const FILLER_MAGIC: u32 = 0xCBD4_3194;

#[derive(Args)]
pub struct Import {
    /// The size of the source's commit log.
    #[arg(long, default_value = "10240")]
    log_mib: NonZeroU32,
    #[arg(long, default_value_t = BODY_BYTES)]
    body_bytes: usize,
    /// Of the new store.
    #[arg(long, default_value = "4")]
    shards: NonZeroU32,
    /// Copies, each followed by an import.
    #[arg(long, default_value = "3")]
    rounds: NonZeroU32,
    /// The binary to measure [default: `corestage` beside this program].
    #[arg(long, value_name = "PATH")]
    corestage: Option<PathBuf>,
    /// Where stores go: a directory on the disk to measure [default: beside this program].
    #[arg(long, value_name = "DIRECTORY")]
    scratch: Option<PathBuf>,
}

impl Import {
    pub fn run(self, report: &mut Report) -> Result<()> {
        let beside = std::env::current_exe()?.with_file_name("perf-scratch");
        let directory = self.scratch.as_ref().unwrap_or(&beside);
        fs::create_dir_all(directory)?;
        let scratch = tempfile::tempdir_in(directory)?;
        let [source, target] = ["source", "target"].map(|name| scratch.path().join(name));
        let log_bytes = u64::from(self.log_mib.get()) << 20;
        let messages = write_store(&source, log_bytes, self.body_bytes)?;
        report.figure("commit log", log_bytes as f64 / MIB, "MiB");
        report.figure("messages", messages as f64, "");

        let (mut copies, mut imports, mut memory) = (Vec::new(), Vec::new(), Vec::new());
        for _ in 0..self.rounds.get() {
            let mut copy = Command::new("cp");
            copy.args(["-r", "--reflink=never"])
                .arg(&source)
                .arg(&target);
            copies.push(measure(&mut copy, &source, &target)?.seconds);

            let run = measure(&mut self.command(&source, &target)?, &source, &target)?;
            let counts: serde_json::Value = serde_json::from_slice(&run.output)?;
            ensure!(
                counts["messages"] == messages,
                "the import of {messages} messages reports {counts}"
            );
            imports.push(run.seconds);
            memory.push(run.memory_mib);
        }
        report.series("copy", &copies);
        report.series("import", &imports);
        report.figure("copy, median", median(&copies), "s");
        report.figure("import, median", median(&imports), "s");
        let ratio = median(&copies) / median(&imports);
        report.judge("speed against the copy's", ratio, "x", Target::AtLeast(0.5));
        report.judge("peak memory", peak(&memory), "MiB", MEMORY_MIB);
        Ok(())
    }

    fn command(&self, source: &Path, target: &Path) -> Result<Command> {
        let beside = std::env::current_exe()?.with_file_name("corestage");
        let mut command = Command::new(self.corestage.as_ref().unwrap_or(&beside));
        command.args(["import", "--json", "--from"]).arg(source);
        for setting in [
            format!("storePathRootDir={}", target.display()),
            format!("shardCount={}", self.shards),
            "brokerIP1=127.0.0.1".to_owned(),
        ] {
            command.arg("--set").arg(setting);
        }
        Ok(command)
    }
}

pub(super) struct Run {
    pub seconds: f64,
    pub memory_mib: f64,
    output: Vec<u8>,
}

/// Deletes `target` afterwards.
pub(super) fn measure(command: &mut Command, source: &Path, target: &Path) -> Result<Run> {
    drop_cached_pages(source)?;
    let (disk, start, mut memory_mib) = (File::open(source)?, Instant::now(), 0.0);
    let child = command
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn();
    let mut child = child.with_context(|| format!("cannot run {command:?}"))?;
    while child.try_wait()?.is_none() {
        memory_mib = Pid(child.id()).peak_memory_mib().unwrap_or(memory_mib);
        std::thread::sleep(Duration::from_millis(5));
    }
    rustix::fs::syncfs(&disk)?;
    let (seconds, ended) = (start.elapsed().as_secs_f64(), child.wait_with_output()?);
    ensure!(
        ended.status.success(),
        "{command:?} failed: {}",
        String::from_utf8_lossy(&ended.stderr)
    );
    fs::remove_dir_all(target)?;
    rustix::fs::syncfs(&disk)?;
    Ok(Run {
        seconds,
        memory_mib,
        output: ended.stdout,
    })
}

/// One topic of messages with a tag, a key and a unique key. Gives their number.
fn write_store(root: &Path, log_bytes: u64, body_bytes: usize) -> Result<u64> {
    let create = |directory: &str, start: u64| {
        fs::create_dir_all(root.join(directory))?;
        let file = File::create(root.join(format!("{directory}/{start:020}")))?;
        anyhow::Ok(BufWriter::with_capacity(1 << 20, file))
    };
    let (host, now) = ("127.0.0.1:10911".parse()?, Timestamp::now());
    let noise: Vec<u8> = (0..(1 << 20) + body_bytes)
        .map(|_| fastrand::u8(..))
        .collect();
    let (mut queues, mut bytes, mut messages) = (Vec::<BufWriter<File>>::new(), Vec::new(), 0u64);
    for base in (0..log_bytes).step_by(LOG_FILE_BYTES as usize) {
        let (mut log, mut at) = (create("commitlog", base)?, base);
        let end = log_bytes.min(base + LOG_FILE_BYTES);
        loop {
            let (offset, id) = (
                messages / u64::from(QUEUES_PER_TOPIC),
                messages as u32 % QUEUES_PER_TOPIC,
            );
            let body = &noise[fastrand::usize(..1 << 20)..][..body_bytes];
            let properties = format!(
                "KEYS\x01order-{messages}\x02UNIQ_KEY\x01{messages:032X}\x02CLUSTER\x01DefaultCluster\x02TAGS\x01paid"
            );
            let record = Record {
                body_crc: record::body_crc(body),
                queue_id: QueueId(id),
                flag: 0,
                queue_offset: QueueOffset(offset),
                physical_offset: PhysicalOffset(at as i64),
                sys_flag: 0,
                born_time: now,
                born_host: host,
                store_time: now,
                store_host: host,
                reconsume_times: 0,
                prepared_offset: PhysicalOffset(0),
                body,
                topic: TOPIC,
                properties: properties.as_bytes(),
            };
            if at + record.size() as u64 + 8 > end {
                break;
            }
            bytes.clear();
            record.encode(&mut bytes);
            log.write_all(&bytes)?;
            if offset % QUEUE_FILE_ROWS == 0 {
                let next = create(&format!("consumequeue/{TOPIC}/{id}"), offset * ROW_BYTES)?;
                match queues.get_mut(id as usize) {
                    Some(full) => std::mem::replace(full, next).flush()?,
                    None => queues.push(next),
                }
            }
            let row = [&at.to_be_bytes()[..], &bytes[..4], &[0; 8]];
            queues[id as usize].write_all(&row.concat())?;
            (at, messages) = (at + bytes.len() as u64, messages + 1);
        }
        log.write_all(
            [(end - at) as u32, FILLER_MAGIC]
                .map(u32::to_be_bytes)
                .as_flattened(),
        )?;
        log.into_inner()?.set_len(end - base)?;
    }
    queues.iter_mut().try_for_each(Write::flush)?;
    let sizes =
        serde_json::json!({"readQueueNums": QUEUES_PER_TOPIC, "writeQueueNums": QUEUES_PER_TOPIC});
    fs::create_dir(root.join("config"))?;
    let topics = serde_json::json!({"topicConfigTable": {TOPIC: sizes}});
    fs::write(root.join("config/topics.json"), topics.to_string())?;
    Ok(messages)
}
