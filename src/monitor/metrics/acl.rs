//! Access control. No series names an account.

use std::rc::Rc;

use super::Page;
use crate::auth::Denials;
use crate::broker::Broker;

pub(super) async fn write(page: &mut Page, broker: &Broker) {
    let cores = broker
        .router
        .ask_all(|it: &Rc<Broker>| it.authorizer().refused())
        .await;
    let total = |count: fn(&Denials) -> u64| cores.iter().map(count).sum::<u64>() as f64;
    let mut refusals = page.counter(
        "corestage_acl_refusals_total",
        "Requests and logins that access control refused.",
    );
    let unauthenticated = total(|it| it.unauthenticated);
    refusals.put(&[("reason", &"unauthenticated")], unauthenticated);
    refusals.put(&[("reason", &"forbidden")], total(|it| it.forbidden));
    let is_broken = broker
        .router
        .security
        .acl
        .as_ref()
        .is_some_and(|it| it.is_broken());
    let mut gauge = |name, help, value| page.gauge(name, help).put(&[], value);
    gauge(
        "corestage_acl_accounts",
        "Accounts in the access rules that are in force.",
        broker.authorizer().account_count() as f64,
    );
    gauge(
        "corestage_acl_files_broken",
        "1 while the ACL files cannot be used, and older rules are in force.",
        is_broken.into(),
    );
}
