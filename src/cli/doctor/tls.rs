//! The certificate and key files, read as the server would read them.

use super::{Check, Finding};
use crate::config::TlsMode;
use crate::tls::{Sides, Summary, Tls};

const TLS: Check = Check("TLS");

pub(super) fn examine(tls: &Tls, sides: Sides) -> Vec<Finding> {
    let summaries = match tls.load(sides) {
        Ok(summaries) => summaries,
        Err(error) => return vec![TLS.fail_with(error)],
    };
    let config = tls.config();
    let mode = match config.mode {
        TlsMode::Disabled => "disabled",
        TlsMode::Permissive => "offered beside plain connections",
        TlsMode::Enforcing => "enforced",
    };
    let mode = match config.mode != TlsMode::Disabled && config.server_identity().is_none() {
        true => TLS.ok(format_args!(
            "{mode}, with a test certificate that proves nothing"
        )),
        false => TLS.ok(mode),
    };
    Vec::from_iter(std::iter::once(mode).chain(summaries.iter().map(dates)))
}

fn dates(summary: &Summary) -> Finding {
    let remedy = "replace the file, which a running server notices, or check this machine's clock";
    match summary.concern() {
        None => TLS.ok(summary),
        Some(concern) if summary.is_valid_now() => {
            TLS.warn(format_args!("{summary} {concern}"), remedy)
        }
        Some(concern) => TLS.fail(format_args!("{summary} {concern}"), remedy),
    }
}
