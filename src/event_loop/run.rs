//! Taking turns until told to stop, on a bare thread or inside tokio.

use std::io;

use super::cancel::Runnable;
use super::driver::Driver;

/// `poll` runs one task. `done` is asked before each wait. The loop must be entered.
#[inline]
pub(crate) fn run_until(
    driver: &mut Driver,
    done: impl Fn() -> bool,
    mut poll: impl FnMut(Runnable),
) -> io::Result<()> {
    #[cfg(feature = "tokio-runtime")]
    if let Some(runtime) = driver.local.shared().tokio.get() {
        return runtime.block_on(super::in_tokio::run_until(driver, done, poll));
    }
    while !done() {
        driver.wait_and_turn(&mut poll)?;
    }
    Ok(())
}
