//! `daemon`, `unload`, `status` and `doctor`.

use std::process::ExitCode;

use anyhow::{Result, anyhow};
use pass_common::record::Mode;

use super::Context;
use crate::{
    client::Client,
    daemon,
    kernel::{self, requirements},
    protocol::{self, Status},
    text::word,
};

pub fn daemon(context: &Context, mode: Mode) -> Result<ExitCode> {
    let level = std::env::var("PASS_AGENT_LOG").ok().and_then(|level| level.parse().ok());
    let logger = tracing_subscriber::fmt().with_writer(std::io::stderr).with_target(false);
    // A full disk must not take the daemon down through its own diagnostics.
    logger.log_internal_errors(false).with_max_level(level.unwrap_or(tracing::Level::INFO)).init();
    daemon::run(&context.paths, mode).map(|()| ExitCode::SUCCESS)
}

pub fn unload(context: &Context) -> Result<ExitCode> {
    requirements::root().map_err(|fix| anyhow!(fix))?;
    let _lock = daemon::lock::evict(&context.paths)?;
    kernel::unload(&context.paths)?;
    context
        .output
        .show(&serde_json::json!({"enforcing": false}), |_| ["Enforcement is lifted.".into()])
}

pub fn status(context: &Context) -> Result<ExitCode> {
    let mut client =
        Client::connect(&context.paths).map_err(|error| match context.paths.pins().exists() {
            true => {
                error.context("the kernel still enforces, but no pass can be admitted or renewed")
            }
            false => error,
        })?;
    context.output.show(&client.get::<Status>(protocol::STATUS)?, |status| {
        let reduced = if status.mode == Mode::NetworkOnly { ": TCP and UDP alone" } else { "" };
        let full =
            if status.log_has_room { "" } else { "; THE DISK IS FULL, so actions are denied" };
        let percent =
            |share: Option<f64>| share.map_or("-".into(), |share| format!("{:.1}%", share * 100.0));
        let [fast, zero_wait, emission] =
            [status.fast_path_coverage, status.zero_wait_ratio, status.receipt_emission]
                .map(percent);
        let slow: String = status
            .slow_lane_reasons
            .iter()
            .map(|(reason, count)| format!(", {count} {reason}"))
            .collect();
        [
            format!("enforcing  {}{reduced}", word(&status.mode)),
            format!("node       {} (process {})", status.node, status.pid),
            format!("sessions   {} open, with {} live passes", status.sessions, status.grants),
            format!(
                "log        {} records, {} of them receipts{full}",
                status.log_sequence, status.receipts
            ),
            format!(
                "fast lane  {fast} coverage, {zero_wait} with no wait, {emission} with a receipt"
            ),
            format!("slow lane  {} open reviews{slow}", status.open_reviews),
            format!(
                "malformed  {} DNS messages, {} TLS hellos",
                status.malformed_dns, status.malformed_hellos
            ),
        ]
    })
}

pub fn doctor(context: &Context) -> Result<ExitCode> {
    let checks = requirements::check(&context.paths);
    for check in &checks {
        context.output.show(check, |check| {
            [format!(
                "{:4}  {:9}  {}",
                if check.ok { "ok" } else { "FAIL" },
                check.check,
                check.detail
            )]
        })?;
    }
    Ok(if checks.iter().all(|check| check.ok) { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
