//! One core's check of requests.

use std::cell::{Cell, RefCell};
use std::fmt::Display;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::rules::{Access, Account, Rules};
use super::signature::{ACCESS_KEY, SigningKey};
use super::table::{self, Need};
use crate::config::BrokerConfig;
use crate::protocol::{Frame, Refusal};

/// A core logs one refusal in this time. The metric counts them all.
const LOG_INTERVAL: Duration = Duration::from_secs(1);

pub struct Guard {
    is_on: bool,
    allows_remote_changes: bool,
    rules: RefCell<Rules>,
    scratch: RefCell<Vec<u8>>,
    refused: Cell<Refused>,
    last_logged: Cell<Option<Instant>>,
}

/// On what grounds a request was let in.
#[derive(Clone, Default)]
pub enum Pass {
    /// None at all. Good for nothing while access control is on.
    #[default]
    Unchecked,
    /// It came from an address on the global white list.
    White(IpAddr),
    Account {
        account: Arc<Account>,
        ip: IpAddr,
        /// If not, the account's white list stood in for the signature.
        is_signed: bool,
    },
}

/// Counts of requests.
#[derive(Clone, Copy, Default)]
pub struct Refused {
    pub unauthenticated: u64,
    pub forbidden: u64,
}

impl Guard {
    pub fn new(config: &BrokerConfig) -> Self {
        let rules = config.acl().map(|keeper| Rules::new(&keeper.files()));
        Self {
            is_on: config.acl_enable,
            allows_remote_changes: config.acl_allow_remote_changes,
            rules: RefCell::new(rules.unwrap_or_default()),
            scratch: RefCell::default(),
            refused: Cell::default(),
            last_logged: Cell::default(),
        }
    }

    #[inline]
    pub fn is_on(&self) -> bool {
        self.is_on
    }

    pub fn set_rules(&self, rules: Rules) {
        self.rules.replace(rules);
    }

    pub fn account_count(&self) -> usize {
        self.rules.borrow().account_count()
    }

    pub fn refused(&self) -> Refused {
        self.refused.get()
    }

    /// Whether the client at `ip` may make this request.
    #[inline]
    pub fn admit(&self, ip: IpAddr, frame: &Frame) -> Result<Pass, Refusal> {
        match self.is_on {
            true => self.check(ip, frame),
            false => Ok(Pass::Unchecked),
        }
    }

    /// Whether the rules as they are now give the holder of `pass` this access. The pass may be old.
    #[inline]
    pub fn allows(&self, pass: &Pass, access: Access<'_>) -> bool {
        !self.is_on || self.holder_may(pass, |account| account.may(access))
    }

    /// Whether there is any topic that the holder of `pass` may not use.
    pub fn restricts(&self, pass: &Pass) -> bool {
        self.is_on && !self.holder_may(pass, Account::may_use_everything)
    }

    #[inline]
    pub fn require(&self, pass: &Pass, access: Access<'_>) -> Result<(), Refusal> {
        match self.allows(pass, access) {
            true => Ok(()),
            false => Err(self.forbid(pass, access)),
        }
    }

    /// Like [`require`](Self::require), for a stored message's topic, which a refusal must not give away.
    pub fn require_for_stored(&self, pass: &Pass, access: Access<'_>) -> Result<(), Refusal> {
        match self.allows(pass, access) {
            true => Ok(()),
            false => Err(self.forbid(pass, "do this in the topic of that message")),
        }
    }

    /// Whether a change to the ACL is taken from this client. A signature does not cover the request's
    /// code, so one that was overheard on another request of an admin may fit a change too.
    pub fn admit_change(&self, ip: IpAddr, has_checked_certificate: bool) -> Result<(), Refusal> {
        if ip.is_loopback() || has_checked_certificate || self.allows_remote_changes {
            return Ok(());
        }
        let action = format_args!(
            "change the ACL from {ip}; connect over loopback or with a checked TLS client certificate, \
             or set aclAllowRemoteChanges=true on the broker"
        );
        Err(self.forbid(&Pass::Unchecked, action))
    }

    /// Whether these are the keys of an admin.
    pub fn log_in(&self, access_key: &str, secret_key: &str) -> bool {
        let offered = SigningKey::new(secret_key);
        let rules = self.rules.borrow();
        let account = rules.account(access_key);
        let is_admin = account.is_some_and(|it| it.key.is_same(&offered) && it.is_admin);
        if !is_admin {
            self.count(|it| it.unauthenticated += 1);
            self.log("a login to the console: these are not an admin's keys");
        }
        is_admin
    }

    fn check(&self, ip: IpAddr, frame: &Frame) -> Result<Pass, Refusal> {
        let code = frame.request_code();
        let need = table::need(code).unwrap_or(Need::Unserved);
        let heeds_white_lists = !matches!(need, Need::SignedAdmin);
        let rules = self.rules.borrow();
        if heeds_white_lists && rules.is_white(ip) {
            return Ok(Pass::White(ip));
        }
        let (account, is_signed) = self.authenticate(&rules, ip, frame, heeds_white_lists)?;
        let pass = Pass::Account {
            account: account.clone(),
            ip,
            is_signed,
        };
        let judge = |access: Access<'_>| match account.may(access) {
            true => Ok(()),
            false => Err(self.forbid(&pass, access)),
        };
        match need {
            Need::Unserved => return Err(Refusal::unsupported(code)),
            Need::SignedAdmin | Need::Admin | Need::Manage(_) if account.is_admin => {}
            Need::SignedAdmin | Need::Admin => {
                let action = format_args!("make the request {code}, which is for admins");
                return Err(self.forbid(&pass, action));
            }
            Need::Use(names) | Need::Manage(names) => names(frame, &judge)?,
        }
        Ok(pass)
    }

    /// The request's account, and whether it took a signature to tell.
    fn authenticate<'a>(
        &self,
        rules: &'a Rules,
        ip: IpAddr,
        frame: &Frame,
        heeds_white_lists: bool,
    ) -> Result<(&'a Arc<Account>, bool), Refusal> {
        // The client is not told which accounts exist. Nor is an unknown key logged: it may be a
        // secret in the wrong place.
        const WRONG: &str = "the access key is unknown, or the signature is wrong";
        let refuse = |remark, cause: &dyn Display| {
            self.count(|it| it.unauthenticated += 1);
            self.log(format_args!("{} from {ip}: {cause}", frame.request_code()));
            Err(denial(remark))
        };
        let Some(access_key) = frame.field(ACCESS_KEY) else {
            let remark =
                "the request is not signed; give the client an access key and a secret key";
            return refuse(remark, &"it is not signed");
        };
        let Some(account) = rules.account(&access_key.text()) else {
            return refuse(WRONG, &"no account has its access key");
        };
        let is_white = heeds_white_lists && account.white_list.contains(ip);
        if is_white || (account.key).has_signed(frame, &mut self.scratch.borrow_mut()) {
            return Ok((account, !is_white));
        }
        let name = &account.access_key;
        refuse(
            WRONG,
            &format_args!("its signature is not that of {name:?}"),
        )
    }

    fn holder_may(&self, pass: &Pass, may: impl FnOnce(&Account) -> bool) -> bool {
        let rules = self.rules.borrow();
        match pass {
            Pass::Unchecked => false,
            Pass::White(ip) => rules.is_white(*ip),
            Pass::Account {
                account,
                ip,
                is_signed,
            } => rules.account(&account.access_key).is_some_and(|now| {
                let still_holds = || match is_signed {
                    true => now.key.is_same(&account.key),
                    false => now.white_list.contains(*ip),
                };
                (Arc::ptr_eq(now, account) || still_holds()) && may(now)
            }),
        }
    }

    #[cold]
    fn forbid(&self, pass: &Pass, action: impl Display) -> Refusal {
        let who = match pass {
            Pass::Unchecked => "this client".to_owned(),
            Pass::White(ip) => format!("the client at {ip}"),
            Pass::Account { account, ip, .. } => {
                format!("the account {:?} at {ip}", account.access_key)
            }
        };
        let remark = format!("{who} may not {action}");
        self.count(|it| it.forbidden += 1);
        self.log(format_args!("a request: {remark}"));
        denial(&remark)
    }

    fn count(&self, add: impl FnOnce(&mut Refused)) {
        let mut refused = self.refused.get();
        add(&mut refused);
        self.refused.set(refused);
    }

    fn log(&self, what: impl Display) {
        let last = self.last_logged.get();
        if last.is_none_or(|last| last.elapsed() >= LOG_INTERVAL) {
            self.last_logged.set(Some(Instant::now()));
            tracing::warn!("access control refused {what}");
        }
    }
}

/// RocketMQ answers with this code, and not with `NO_PERMISSION`.
fn denial(remark: &str) -> Refusal {
    Refusal::system_error(format_args!("{}{remark}", super::DENIED))
}
