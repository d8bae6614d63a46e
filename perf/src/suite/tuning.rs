//! The ways in which servers are set up, and the tunings that Apache RocketMQ tries in each.

use crate::server::{Layout, Topology};

/// Rows on one bed share Apache's warmed servers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Bed {
    Async,
    Sync,
    Acl,
    MasterAndSlave,
    Raft,
    /// For the clients of RocketMQ 5, which version 4 cannot serve.
    Proxy,
}

pub struct Tuning {
    pub name: &'static str,
    pub settings: &'static [&'static str],
}

const LEAN_SETTINGS: &[&str] = &[
    "useReentrantLockWhenPutMessage=false",
    "useEpollNativeSelector=true",
    "serverSelectorThreads=1",
    "serverWorkerThreads=1",
    "serverNettyWorkerGroupEnable=false",
    "transferMsgByHeap=false",
];

/// On one core these are a reentrant lock and one send thread.
const DEFAULTS: Tuning = Tuning {
    name: "defaults",
    settings: &[],
};
const LEAN: Tuning = Tuning {
    name: "spin lock, epoll, fewest network threads, zero-copy pulls",
    settings: LEAN_SETTINGS,
};
const THREADS: Tuning = Tuning {
    name: "4 send threads",
    settings: &["sendMessageThreadPoolNums=4"],
};
/// The pool holds five of the log's files in locked memory, so they are made smaller.
const TRANSIENT: Tuning = Tuning {
    name: "transient store pool (loses acknowledged messages on kill -9)",
    settings: &[
        "transientStorePoolEnable=true",
        "mappedFileSizeCommitLog=268435456",
    ],
};
const LARGE_TRANSFERS: Tuning = Tuning {
    name: "transfers of 1 MiB to the slave",
    settings: &["haTransferBatchSize=1048576"],
};
const BATCH_PUSH: Tuning = Tuning {
    name: "batch push",
    settings: &["enableBatchPush=true"],
};
/// The proxy cannot read a zero-copy answer.
const LEAN_PROXY: Tuning = Tuning {
    name: "spin lock, epoll, fewest threads",
    settings: &[
        "useReentrantLockWhenPutMessage=false",
        "useEpollNativeSelector=true",
        "serverSelectorThreads=1",
        "serverWorkerThreads=1",
        "serverNettyWorkerGroupEnable=false",
        "enableGrpcEpoll=true",
        "grpcWorkerLoopNum=1",
        "grpcThreadPoolNums=1",
    ],
};
const MERGED_ACKS: Tuning = Tuning {
    name: "acks merged in memory (forgets leases and acks on kill -9)",
    settings: &["enablePopBufferMerge=true"],
};

impl Bed {
    pub fn layout(self) -> Layout<'static> {
        Layout {
            topology: match self {
                Self::MasterAndSlave => Topology::MasterAndSlave,
                Self::Raft => Topology::Raft,
                _ => Topology::Single,
            },
            acl: self == Self::Acl,
            grpc: self == Self::Proxy,
            light_name_server: true,
            settings: match self {
                Self::Sync => &["flushDiskType=SYNC_FLUSH"],
                _ => &["flushDiskType=ASYNC_FLUSH"],
            },
            ..Layout::default()
        }
    }

    pub fn tunings(self) -> &'static [Tuning] {
        match self {
            Self::Async => &[DEFAULTS, LEAN, THREADS, TRANSIENT],
            Self::Sync => &[DEFAULTS, LEAN],
            Self::Acl => &[LEAN],
            Self::MasterAndSlave => &[LARGE_TRANSFERS],
            Self::Raft => &[DEFAULTS, BATCH_PUSH],
            Self::Proxy => &[DEFAULTS, LEAN_PROXY, MERGED_ACKS],
        }
    }
}
