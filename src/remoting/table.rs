//! Every request that the broker serves: who may make it, on which brokers, and its handler.

use std::rc::Rc;

use corestage_shards::env::LocalBoxFuture;

use super::{
    Answer, Call, Remoting, accounts, consumers, groups, members, progress, pull, queries, send,
    settings, topics, transactions,
};
use crate::auth::Principal;
use crate::net::{Flow, Responder};
use crate::protocol::{Frame, RequestCode, ResponseCode};

#[derive(Clone, Copy)]
pub(super) struct Row {
    pub permission: Permission,
    pub role: Role,
    pub handler: Handler,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Permission {
    /// Any account may ask. The operation then checks the topics and groups that the request uses.
    Account,
    Admin,
    /// An admin's signature. No white list stands in for it.
    SignedAdmin,
}

#[derive(Clone, Copy)]
pub(super) enum Role {
    Any,
    /// A slave or a follower refuses it with this code, as RocketMQ's slave does.
    Master(ResponseCode),
}

#[derive(Clone, Copy)]
pub(super) enum Handler {
    /// Runs in the connection's own turn, and must not wait.
    Direct(fn(&Rc<Remoting>, Principal, Frame, Responder) -> Flow),
    Task(Size, Task),
}

pub(super) type Task = fn(Call) -> LocalBoxFuture<'static, Answer>;

/// How large a handler's answer can be.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Size {
    Small,
    /// The handler starts only when the client has read what it was sent before, and only a few run on a core,
    /// so that a run of small requests cannot fill memory with answers.
    Bulky,
    /// As `Bulky`, for a handler that waits for another machine and so must not keep others from their turn.
    Remote,
}

const ANY: Role = Role::Any;
const STORES: Role = Role::Master(ResponseCode::SERVICE_NOT_AVAILABLE);
const SETTLES: Role = Role::Master(ResponseCode::SLAVE_NOT_AVAILABLE);
const CHANGES: Role = Role::Master(ResponseCode::SYSTEM_ERROR);

macro_rules! requests {
    ($($code:ident: $permission:ident, $role:ident, $size:ident, $handler:path;)*) => {
        #[inline]
        pub(super) fn row(code: RequestCode) -> Option<Row> {
            Some(match code {
                $(RequestCode::$code => Row {
                    permission: Permission::$permission,
                    role: $role,
                    handler: requests!(@$size $handler),
                },)*
                _ => return None,
            })
        }
    };
    (@Direct $handler:path) => { Handler::Direct($handler) };
    (@$size:ident $handler:path) => { Handler::Task(Size::$size, |call| Box::pin($handler(call))) };
}

requests! {
    SEND_MESSAGE:                             Account,     STORES,  Direct, send::send;
    SEND_MESSAGE_V2:                          Account,     STORES,  Direct, send::send;
    SEND_BATCH_MESSAGE:                       Account,     STORES,  Direct, send::send;
    SEND_REPLY_MESSAGE:                       Account,     STORES,  Small,  send::reply;
    SEND_REPLY_MESSAGE_V2:                    Account,     STORES,  Small,  send::reply;
    CONSUMER_SEND_MSG_BACK:                   Account,     STORES,  Small,  send::send_back;
    RECALL_MESSAGE:                           Account,     ANY,     Small,  send::recall;
    GET_ALL_DELAY_OFFSET:                     Admin,       ANY,     Small,  send::delay_progress;
    END_TRANSACTION:                          Account,     SETTLES, Small,  transactions::end;
    RESUME_CHECK_HALF_MESSAGE:                Account,     STORES,  Small,  transactions::resume;

    PULL_MESSAGE:                             Account,     ANY,     Direct, pull::pull;
    LITE_PULL_MESSAGE:                        Account,     ANY,     Direct, pull::pull;
    CHECK_CLIENT_CONFIG:                      Account,     ANY,     Small,  consumers::check_filter;
    HEART_BEAT:                               Account,     ANY,     Small,  consumers::heartbeat;
    UNREGISTER_CLIENT:                        Account,     ANY,     Small,  consumers::unregister;
    GET_CONSUMER_LIST_BY_GROUP:               Account,     ANY,     Small,  consumers::consumer_list;
    QUERY_CONSUMER_OFFSET:                    Account,     ANY,     Small,  consumers::query_offset;
    UPDATE_CONSUMER_OFFSET:                   Account,     ANY,     Small,  consumers::commit_offset;
    LOCK_BATCH_MQ:                            Account,     ANY,     Small,  consumers::lock_queues;
    UNLOCK_BATCH_MQ:                          Account,     ANY,     Small,  consumers::unlock_queues;

    SEARCH_OFFSET_BY_TIMESTAMP:               Account,     ANY,     Small,  queries::offset_by_time;
    GET_MAX_OFFSET:                           Account,     ANY,     Small,  queries::max_offset;
    GET_MIN_OFFSET:                           Account,     ANY,     Small,  queries::min_offset;
    GET_EARLIEST_MSG_STORETIME:               Account,     ANY,     Small,  queries::earliest_store_time;
    QUERY_MESSAGE:                            Account,     ANY,     Bulky,  queries::by_key;
    VIEW_MESSAGE_BY_ID:                       Account,     ANY,     Bulky,  queries::by_offset;

    UPDATE_AND_CREATE_TOPIC:                  Admin,       CHANGES, Small,  topics::put_topic;
    UPDATE_AND_CREATE_TOPIC_LIST:             Admin,       CHANGES, Small,  topics::put_topics;
    DELETE_TOPIC_IN_BROKER:                   Admin,       CHANGES, Small,  topics::delete_topic;
    CLEAN_UNUSED_TOPIC:                       Admin,       CHANGES, Small,  topics::clean_unused_topics;
    GET_TOPIC_CONFIG:                         Account,     ANY,     Small,  topics::topic_config;
    GET_ALL_TOPIC_CONFIG:                     Admin,       ANY,     Bulky,  topics::all_topics;
    GET_SYSTEM_TOPIC_LIST_FROM_BROKER:        Account,     ANY,     Small,  topics::system_topics;
    DELETE_EXPIRED_COMMITLOG:                 Admin,       ANY,     Small,  topics::delete_expired;

    UPDATE_AND_CREATE_SUBSCRIPTIONGROUP:      Admin,       CHANGES, Small,  groups::put_group;
    UPDATE_AND_CREATE_SUBSCRIPTIONGROUP_LIST: Admin,       CHANGES, Small,  groups::put_groups;
    DELETE_SUBSCRIPTIONGROUP:                 Admin,       CHANGES, Small,  groups::delete_group;
    GET_SUBSCRIPTIONGROUP_CONFIG:             Account,     ANY,     Small,  groups::group_config;
    GET_ALL_SUBSCRIPTIONGROUP_CONFIG:         Admin,       ANY,     Bulky,  groups::all_groups;
    GET_ALL_CONSUMER_OFFSET:                  Admin,       ANY,     Bulky,  groups::all_offsets;

    GET_TOPIC_STATS_INFO:                     Account,     ANY,     Bulky,  progress::topic_stats;
    QUERY_CONSUME_QUEUE:                      Account,     ANY,     Bulky,  progress::queue_index;
    CLEAN_EXPIRED_CONSUMEQUEUE:               Admin,       ANY,     Small,  progress::clean_expired_queues;
    GET_CONSUME_STATS:                        Account,     ANY,     Bulky,  progress::consume_stats;
    GET_BROKER_CONSUME_STATS:                 Admin,       ANY,     Bulky,  progress::broker_consume_stats;
    QUERY_CONSUME_TIME_SPAN:                  Account,     ANY,     Bulky,  progress::time_spans;
    QUERY_TOPIC_CONSUME_BY_WHO:               Account,     ANY,     Bulky,  progress::groups_of_topic;
    QUERY_TOPICS_BY_CONSUMER:                 Account,     ANY,     Bulky,  progress::topics_of_group;
    QUERY_CORRECTION_OFFSET:                  Admin,       ANY,     Bulky,  progress::correction_offsets;
    CLONE_GROUP_OFFSET:                       Admin,       CHANGES, Bulky,  progress::clone_offsets;
    INVOKE_BROKER_TO_RESET_OFFSET:            Account,     CHANGES, Bulky,  progress::reset_offsets;

    GET_CONSUMER_CONNECTION_LIST:             Account,     ANY,     Bulky,  members::consumer_connections;
    GET_PRODUCER_CONNECTION_LIST:             Admin,       ANY,     Bulky,  members::producer_connections;
    GET_ALL_PRODUCER_INFO:                    Admin,       ANY,     Bulky,  members::all_producers;
    QUERY_SUBSCRIPTION_BY_CONSUMER:           Account,     ANY,     Bulky,  members::subscription;
    QUERY_ASSIGNMENT:                         Account,     ANY,     Remote, members::assignment;
    INVOKE_BROKER_TO_GET_CONSUMER_STATUS:     Account,     ANY,     Small,  members::consumer_status;
    GET_CONSUMER_RUNNING_INFO:                Admin,       ANY,     Small,  members::running_info;
    CONSUME_MESSAGE_DIRECTLY:                 Account,     ANY,     Small,  members::consume_directly;

    UPDATE_BROKER_CONFIG:                     Admin,       ANY,     Small,  settings::update_config;
    GET_BROKER_CONFIG:                        Admin,       ANY,     Small,  settings::config;
    GET_BROKER_RUNTIME_INFO:                  Admin,       ANY,     Small,  settings::runtime_info;
    VIEW_BROKER_STATS_DATA:                   Admin,       ANY,     Small,  settings::traffic;

    UPDATE_AND_CREATE_ACL_CONFIG:             SignedAdmin, ANY,     Small,  accounts::put_account;
    DELETE_ACL_CONFIG:                        SignedAdmin, ANY,     Small,  accounts::delete_account;
    UPDATE_GLOBAL_WHITE_ADDRS_CONFIG:         SignedAdmin, ANY,     Small,  accounts::set_white_list;
    GET_BROKER_CLUSTER_ACL_CONFIG:            SignedAdmin, ANY,     Bulky,  accounts::accounts;
    GET_BROKER_CLUSTER_ACL_INFO:              Admin,       ANY,     Small,  accounts::acl_versions;
}

/// The codes that have a name and no row. A test holds that every named code is in one place or the other.
pub const NOT_SERVED: &[RequestCode] = &[
    // For name servers.
    RequestCode::PUT_KV_CONFIG,
    RequestCode::GET_KV_CONFIG,
    RequestCode::DELETE_KV_CONFIG,
    RequestCode::GET_KVLIST_BY_NAMESPACE,
    RequestCode::REGISTER_BROKER,
    RequestCode::UNREGISTER_BROKER,
    RequestCode::QUERY_DATA_VERSION,
    RequestCode::GET_ROUTEINFO_BY_TOPIC,
    RequestCode::GET_BROKER_CLUSTER_INFO,
    RequestCode::WIPE_WRITE_PERM_OF_BROKER,
    RequestCode::ADD_WRITE_PERM_OF_BROKER,
    RequestCode::GET_ALL_TOPIC_LIST_FROM_NAMESERVER,
    RequestCode::DELETE_TOPIC_IN_NAMESRV,
    RequestCode::GET_TOPICS_BY_CLUSTER,
    RequestCode::GET_SYSTEM_TOPIC_LIST_FROM_NS,
    RequestCode::GET_UNIT_TOPIC_LIST,
    RequestCode::GET_HAS_UNIT_SUB_TOPIC_LIST,
    RequestCode::GET_HAS_UNIT_SUB_UNUNIT_TOPIC_LIST,
    RequestCode::UPDATE_NAMESRV_CONFIG,
    RequestCode::GET_NAMESRV_CONFIG,
    // For clients.
    RequestCode::CHECK_TRANSACTION_STATE,
    RequestCode::NOTIFY_CONSUMER_IDS_CHANGED,
    RequestCode::RESET_CONSUMER_CLIENT_OFFSET,
    RequestCode::GET_CONSUMER_STATUS_FROM_CLIENT,
    RequestCode::PUSH_REPLY_MESSAGE_TO_CLIENT,
    // POP.
    RequestCode::SET_MESSAGE_REQUEST_MODE,
    RequestCode::POP_MESSAGE,
    RequestCode::ACK_MESSAGE,
    RequestCode::BATCH_ACK_MESSAGE,
    RequestCode::CHANGE_MESSAGE_INVISIBLETIME,
    // Obsolete.
    RequestCode::QUERY_BROKER_OFFSET,
    RequestCode::GET_TOPIC_CONFIG_LIST,
    RequestCode::GET_TOPIC_NAME_LIST,
    RequestCode::TRIGGER_DELETE_FILES,
    RequestCode::SUSPEND_CONSUMER,
    RequestCode::RESUME_CONSUMER,
    RequestCode::RESET_CONSUMER_OFFSET_IN_CONSUMER,
    RequestCode::RESET_CONSUMER_OFFSET_IN_BROKER,
    RequestCode::ADJUST_CONSUMER_THREAD_POOL,
    RequestCode::WHO_CONSUME_THE_MESSAGE,
    RequestCode::REGISTER_FILTER_SERVER,
    RequestCode::REGISTER_MESSAGE_FILTER_CLASS,
];

pub fn is_served(code: RequestCode) -> bool {
    row(code).is_some()
}
