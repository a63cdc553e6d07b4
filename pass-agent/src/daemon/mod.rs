//! The daemon: the engine on one thread, and all that waits for sockets on another.

pub mod lock;
mod reaper;
mod warden;

use std::{fs, os::unix::fs::PermissionsExt as _, sync::Arc};

use anyhow::{Context as _, Result};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use pass_common::record::Mode;
use tokio::{
    net::UnixListener,
    signal::unix::{SignalKind, signal},
    sync::{mpsc, oneshot},
    task::{LocalSet, spawn_local},
};

use self::warden::Warden;
use crate::{
    api::{Api, Node as _},
    config::{Config, Paths},
    engine::Engine,
    kernel::{Kernel, requirements},
};

/// Serves until SIGTERM or SIGINT. Enforcement stays when it returns, whichever way.
pub fn run(paths: &Paths, mode: Mode) -> Result<()> {
    requirements::require(paths, mode)?;
    let config = Config::load(&paths.config)?;
    let _lock = lock::acquire(paths)?;
    // Each session holds a few sockets.
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most, most)?;
    let kernel = Arc::new(Kernel::start(paths, &config, mode)?);

    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    LocalSet::new().block_on(&runtime, serve(paths, config, kernel))
}

async fn serve(paths: &Paths, config: Config, kernel: Arc<Kernel>) -> Result<()> {
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let (notices, inbox) = mpsc::unbounded_channel();
    let (engine, jobs) =
        Engine::recover(paths.clone(), config.clone(), kernel.clone(), notices.clone())?;
    let (planner, (done, mut stopped)) = (engine.planner(), oneshot::channel());
    std::thread::Builder::new().name("engine".into()).spawn(move || done.send(engine.run()))?;

    let warden = Warden::start(kernel.clone(), jobs.clone(), config, notices, inbox)?;
    warden.catch_up().await;
    spawn_local(relay_diagnostics(kernel.clone()));
    spawn_local(Api::new(planner, jobs.clone(), warden)?.serve(listen(paths)?));
    tracing::info!(mode = ?kernel.mode, "enforcing");

    tokio::select! {
        result = &mut stopped => return result.context("the engine has failed")?,
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    fs::remove_file(paths.admin_socket())?;
    jobs.send(Engine::stop);
    stopped.await.context("the engine has failed")?
}

fn listen(paths: &Paths) -> Result<UnixListener> {
    let path = paths.admin_socket();
    // We hold the lock, so any socket here is a dead daemon's.
    let _ = fs::remove_file(&path);
    let listener = UnixListener::bind(&path)
        .with_context(|| format!("cannot listen at {}", path.display()))?;
    fs::set_permissions(&path, fs::Permissions::from_mode(0o600))?;
    Ok(listener)
}

async fn relay_diagnostics(kernel: Arc<Kernel>) -> Result<()> {
    let mut logger = crate::sys::readable(kernel.diagnostics()?)?;
    loop {
        let mut ready = logger.readable_mut().await?;
        ready.get_inner_mut().flush();
        ready.clear_ready();
    }
}
