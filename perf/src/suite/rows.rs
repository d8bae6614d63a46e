//! What the suite measures, in the order of measuring, and the targets.

use super::figure::Figure::{self, Cpu, Memory, P50, P99, P999, Rate, Seconds};
use super::tuning::Bed;
use super::work::{Sends, Work};
use crate::report::Target::{self, AtLeast, AtMost};

pub struct Row {
    pub id: &'static str,
    pub title: &'static str,
    pub kind: Kind,
    /// Each target is for the ratio to the reference. The first figure decides a tuning trial.
    pub goals: &'static [(Figure, Option<Target>)],
    pub note: &'static str,
}

#[derive(Clone, Copy)]
pub enum Kind {
    /// The same load on every server. Apache's tuning is the best one for the row `tuned_by`.
    Load {
        bed: Bed,
        work: Work,
        tuned_by: &'static str,
    },
    Start,
    Restart,
    Own(Own),
}

/// Corestage against itself.
#[derive(Clone, Copy)]
pub enum Own {
    ManyQueues,
    WhileDraining,
    TwoShards { body_bytes: usize },
    CrossCore,
    Polling,
    DoingNothing,
}

const PIPELINED: Sends = Sends {
    body_bytes: 1024,
    batch: 1,
    connections: 1,
    in_flight: 64,
    many_queues: false,
    tls: false,
};
pub const SEND: Work = Work::Send(PIPELINED);
pub const SEND_TO_MANY_QUEUES: Work = Work::Send(Sends {
    many_queues: true,
    ..PIPELINED
});
pub const SINGLE: Work = Work::Send(Sends {
    in_flight: 1,
    ..PIPELINED
});
pub const MANY_CONNECTIONS: Work = Work::Send(Sends {
    connections: 64,
    in_flight: 1,
    ..PIPELINED
});
const POP_NOTE: &str = "4 pops of 32 messages and 64 acks of one are in flight. The invisible time is an hour, so the work that \
    Apache does when that is over is not counted.";
const REPORTED: &[(Figure, Option<Target>)] = &[(Rate, None)];

const fn load(bed: Bed, work: Work, tuned_by: &'static str) -> Kind {
    Kind::Load {
        bed,
        work,
        tuned_by,
    }
}

#[rustfmt::skip]
pub static ROWS: &[Row] = &[
    Row {
        id: "send",
        title: "ASYNC_FLUSH sends, one connection, 64 in flight",
        kind: load(Bed::Async, SEND, "send"),
        goals: &[(Rate, Some(AtLeast(10.0))), (Cpu, None)],
        note: "",
    },
    Row {
        id: "send-connections",
        title: "ASYNC_FLUSH sends, 64 connections, 1 in flight each",
        kind: load(Bed::Async, MANY_CONNECTIONS, "send-connections"),
        goals: &[(Rate, Some(AtLeast(3.0)))],
        note: "",
    },
    Row {
        id: "send-single",
        title: "ASYNC_FLUSH send, 1 in flight",
        kind: load(Bed::Async, SINGLE, "send-single"),
        goals: &[(P50, Some(AtMost(0.6))), (P999, Some(AtMost(0.25)))],
        note: "",
    },
    Row {
        id: "delivery",
        title: "Send to long-polling consumer, at a fixed rate",
        kind: load(Bed::Async, Work::Delivery, "delivery"),
        goals: &[(P99, Some(AtMost(0.2)))],
        note: "",
    },
    Row {
        id: "pull-tail",
        title: "Pulls at the tail",
        kind: load(Bed::Async, Work::Tail, "pull-tail"),
        goals: &[(Rate, Some(AtLeast(2.0)))],
        note: "The newest 1,000 messages of each queue are read again and again, 32 to a pull, with 16 pulls in flight.",
    },
    Row {
        id: "pull-backlog",
        title: "Draining a backlog that is in no cache",
        kind: load(Bed::Async, Work::Backlog, "pull-tail"),
        goals: &[(Rate, Some(AtLeast(1.5)))],
        note: "Each run must fetch at least 90% of the backlog from the disk. A cache below the operating system is not emptied.",
    },
    Row {
        id: "send-128",
        title: "Sends of 128 B",
        kind: load(Bed::Async, Work::Send(Sends { body_bytes: 128, ..PIPELINED }), "send"),
        goals: REPORTED,
        note: "",
    },
    Row {
        id: "send-16k",
        title: "Sends of 16 KiB",
        kind: load(Bed::Async, Work::Send(Sends { body_bytes: 16 << 10, ..PIPELINED }), "send"),
        goals: REPORTED,
        note: "",
    },
    Row {
        id: "send-batch",
        title: "Batches of 32, 16 in flight",
        kind: load(Bed::Async, Work::Send(Sends { batch: 32, in_flight: 16, ..PIPELINED }), "send"),
        goals: REPORTED,
        note: "",
    },
    Row {
        id: "java",
        title: "Apache's Java client, 64 in flight",
        kind: load(Bed::Async, Work::Java { in_flight: 64 }, "send"),
        goals: &[(Rate, None), (Cpu, None)],
        note: "",
    },
    Row {
        id: "java-single",
        title: "Apache's Java client, 1 in flight",
        kind: load(Bed::Async, Work::Java { in_flight: 1 }, "send-single"),
        goals: REPORTED,
        note: "",
    },
    Row {
        id: "send-tls",
        title: "Sends over TLS",
        kind: load(Bed::Async, Work::Send(Sends { tls: true, ..PIPELINED }), "send"),
        goals: REPORTED,
        note: "Apache uses the JDK's TLS: its artifacts on Maven Central bring no native library for it.",
    },
    // Last on these servers, because Apache goes on visiting each queue's file.
    Row {
        id: "send-queues",
        title: "Sends to 10,000 queues",
        kind: load(Bed::Async, SEND_TO_MANY_QUEUES, "send"),
        goals: REPORTED,
        note: "Apache keeps its default of a file for each queue. Version 5's RocksDB queues were not tried.",
    },
    Row {
        id: "sync",
        title: "SYNC_FLUSH sends, 64 in flight",
        kind: load(Bed::Sync, SEND, "sync"),
        goals: &[(Rate, Some(AtLeast(5.0)))],
        note: "",
    },
    Row {
        id: "sync-single",
        title: "SYNC_FLUSH send, 1 in flight",
        kind: load(Bed::Sync, SINGLE, "sync-single"),
        goals: &[(Rate, Some(AtLeast(2.5))), (P99, None)],
        note: "",
    },
    Row {
        id: "send-acl",
        title: "Signed sends, with ACL on",
        kind: load(Bed::Acl, SEND, "send-acl"),
        goals: REPORTED,
        note: "The account is an administrator. Version 5 runs ACL 2.0, and checks every signature.",
    },
    Row {
        id: "sync-master",
        title: "SYNC_MASTER with one slave, 64 in flight",
        kind: load(Bed::MasterAndSlave, SEND, "sync-master"),
        goals: &[(Rate, Some(AtLeast(3.0)))],
        note: "Master and slave share the server's core and disk, and both have ASYNC_FLUSH. CPU is that of both.",
    },
    Row {
        id: "raft",
        title: "Raft group of three (synced) against DLedger (not synced)",
        kind: load(Bed::Raft, SEND, "raft"),
        goals: &[(Rate, Some(AtLeast(3.0)))],
        note: "The members share the server's core and disk, and CPU is that of all three. Corestage acknowledges once a \
               majority has synced. DLedger acknowledges once a majority has the message in its page cache, whatever \
               flushDiskType says, and syncs in the background.",
    },
    Row {
        id: "grpc-send",
        title: "gRPC sends, 64 in flight",
        kind: load(Bed::Proxy, Work::GrpcSend, "grpc-send"),
        goals: &[(Rate, Some(AtLeast(8.0))), (Cpu, None)],
        note: "Apache's proxy runs in its broker's process. There is no TLS.",
    },
    Row {
        id: "grpc-receive",
        title: "gRPC receive and ack",
        kind: load(Bed::Proxy, Work::Pop { by_grpc: true }, "grpc-receive"),
        goals: &[(Rate, Some(AtLeast(8.0))), (Cpu, None)],
        note: POP_NOTE,
    },
    Row {
        id: "pop",
        title: "Remoting pop and ack",
        kind: load(Bed::Proxy, Work::Pop { by_grpc: false }, "pop"),
        goals: &[(Rate, Some(AtLeast(8.0))), (Cpu, None)],
        note: POP_NOTE,
    },
    Row {
        id: "grpc-delivery",
        title: "gRPC send to a waiting consumer, at a fixed rate",
        kind: load(Bed::Proxy, Work::GrpcDelivery, "grpc-send"),
        goals: &[(P99, Some(AtMost(0.2)))],
        note: "Four receives wait at a time, and each message is acknowledged.",
    },
    Row {
        id: "start",
        title: "A new name server and broker",
        kind: Kind::Start,
        goals: &[(Seconds, Some(AtMost(0.05))), (Memory, Some(AtMost(0.25)))],
        note: "Memory is the resident size of both, 2 s after the first send. Apache's heap is not touched in advance.",
    },
    Row {
        id: "restart",
        title: "Restart after kill -9 with 2 GiB stored",
        kind: Kind::Restart,
        goals: &[(Seconds, Some(AtMost(0.1)))],
        note: "The page cache keeps what it has.",
    },
    Row {
        id: "own-queues",
        title: "10,000 queues instead of 16",
        kind: Kind::Own(Own::ManyQueues),
        goals: &[(Rate, Some(AtLeast(0.8)))],
        note: "",
    },
    Row {
        id: "own-draining",
        title: "Sends while a backlog is drained",
        kind: Kind::Own(Own::WhileDraining),
        goals: &[(P99, Some(AtMost(2.0)))],
        note: "The consumer reads from the disk as fast as it can. It shares the generator's core, at the lowest priority.",
    },
    Row {
        id: "own-shards",
        title: "Two shards on two cores, driven in-process",
        kind: Kind::Own(Own::TwoShards { body_bytes: 1024 }),
        goals: &[(Rate, Some(AtLeast(1.8)))],
        note: "What is written to segments is discarded, so that no disk is the limit. The shards are the ones built into corestage-perf, with default settings.",
    },
    Row {
        id: "own-shards-128",
        title: "Two shards on two cores, in-process, 128 B",
        kind: Kind::Own(Own::TwoShards { body_bytes: 128 }),
        goals: REPORTED,
        note: "Small messages ask less of the memory that the cores share.",
    },
    Row {
        id: "own-cross-core",
        title: "Sends that cross to another core",
        kind: Kind::Own(Own::CrossCore),
        goals: &[(Cpu, Some(AtMost(1.3)))],
        note: "One broker has two shards, on the server's core and on the generator's. CPU is that of both. \
               They do not poll, which would count waiting as work.",
    },
    Row {
        id: "own-connections",
        title: "64 connections, 1 in flight each, against a server that does nothing",
        kind: Kind::Own(Own::DoingNothing),
        goals: &[(Rate, Some(AtLeast(0.8)))],
        note: "That server reads each request and writes a reply. It stores nothing, and never sleeps.",
    },
    Row {
        id: "own-polling",
        title: "ASYNC_FLUSH send, 1 in flight, with and without polling",
        kind: Kind::Own(Own::Polling),
        goals: &[(P50, None), (Cpu, None)],
        note: "",
    },
];

impl Row {
    #[cfg(test)]
    pub fn named(id: &str) -> Option<&'static Self> {
        ROWS.iter().find(|row| row.id == id)
    }

    pub fn has_target(&self) -> bool {
        self.goals.iter().any(|(_, target)| target.is_some())
    }

    pub fn bed(&self) -> Option<Bed> {
        match self.kind {
            Kind::Load { bed, .. } => Some(bed),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_row_is_tuned_by_one_on_the_same_servers() {
        for row in ROWS {
            assert!(std::ptr::eq(Row::named(row.id).unwrap(), row), "{}", row.id);
            if let Kind::Load { tuned_by, .. } = row.kind {
                assert!(
                    Row::named(tuned_by).unwrap().bed() == row.bed(),
                    "{}",
                    row.id
                );
            }
        }
    }
}
