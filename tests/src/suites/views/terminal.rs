//! A real terminal: tmux, with a server of the test's own.

use std::process::Command;

use pass_tests::{Node, Run, guest, wait_until};

pub struct Terminal {
    socket: String,
}

impl Terminal {
    /// Runs `pass-agent ARGS` on 80×24, and prints its exit status after it.
    pub fn start(node: &Node, args: &str) -> Self {
        let terminal = Self { socket: guest::scratch("tmux") };
        let script =
            format!("{} --root {} {args}; echo \"exit $?\"; exec cat", guest::AGENT, node.root);
        let copy = format!("cat > {}.out", terminal.socket);
        // The command starts at the first key, so that the copy misses nothing.
        let script = format!("read -r _; {script}");
        terminal.tmux(&[
            "new-session",
            "-d",
            "-x",
            "80",
            "-y",
            "24",
            "sh",
            "-c",
            &script,
            ";",
            "pipe-pane",
            &copy,
        ]);
        terminal.press("Enter");
        terminal
    }

    /// Keys by tmux's names, such as `a` or `Enter`, with spaces between them.
    pub fn press(&self, keys: &str) {
        self.tmux(&["send-keys"].into_iter().chain(keys.split(' ')).collect::<Vec<_>>());
    }

    pub fn screen(&self) -> String {
        self.tmux(&["capture-pane", "-p"])
    }

    /// All that was written to the terminal so far.
    pub fn written(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(format!("{}.out", self.socket)).unwrap_or_default())
            .into()
    }

    /// Waits until `part` of the screen shows all of `texts`, and returns that part.
    #[track_caller]
    pub fn wait_in(&self, part: impl Fn(&str) -> String, texts: &[&str]) -> String {
        let mut shown = String::new();
        wait_until(&format!("the screen shows {texts:?}"), || {
            shown = part(&self.screen());
            texts.iter().all(|text| shown.contains(text))
        });
        shown
    }

    #[track_caller]
    pub fn wait_for(&self, texts: &[&str]) -> String {
        self.wait_in(str::to_owned, texts)
    }

    /// One of tmux's variables, such as `pane_title`.
    pub fn variable(&self, name: &str) -> String {
        self.tmux(&["display-message", "-p", &format!("#{{{name}}}")]).trim().into()
    }

    fn tmux(&self, args: &[&str]) -> String {
        let mut tmux = Command::new("tmux");
        tmux.args(["-u", "-f", "/dev/null", "-S", &self.socket])
            .args(args)
            .env("LC_ALL", "C.UTF-8");
        tmux.reply().ok().stdout
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let _ = Command::new("tmux")
                .args(["-u", "-S", &self.socket, "capture-pane", "-p"])
                .status();
        }
    }
}
