//! What each kind of service needs: its files, and the commands that use them.

use anyhow::Result;
use shlex::try_quote;

use pacer_proxy::Address;

pub(super) const KEY: &str = "keys/client.key";

#[derive(Clone, Copy, clap::ValueEnum)]
pub(super) enum Preset {
    /// A site, for a browser with a SOCKS proxy
    Web,
    /// Requests and responses of a bounded size
    Api,
    /// Token streams, such as server-sent events
    Llm,
    /// DASH or HLS
    Video,
    /// ssh and scp
    Ssh,
    /// Files sent to the server
    Upload,
    /// Queries to PostgreSQL or another database
    Database,
}

/// A preset's files and commands, filled in for one server.
pub(super) struct Plan {
    /// Names and contents of all but the key.
    pub(super) files: Vec<(&'static str, String)>,
    pub(super) on_server: Vec<String>,
    pub(super) on_client: Vec<String>,
}

impl Preset {
    pub(super) fn backend(self) -> &'static str {
        match self {
            Self::Ssh => "127.0.0.1:22",
            Self::Database => "127.0.0.1:5432",
            Self::Web | Self::Api | Self::Llm | Self::Video | Self::Upload => "127.0.0.1:8080",
        }
    }

    fn classes(self) -> &'static str {
        match self {
            Self::Web => include_str!("presets/web.toml"),
            Self::Api => include_str!("presets/api.toml"),
            Self::Llm => include_str!("presets/llm.toml"),
            Self::Video => include_str!("presets/video.toml"),
            Self::Ssh => include_str!("presets/ssh.toml"),
            Self::Upload => include_str!("presets/upload.toml"),
            Self::Database => include_str!("presets/database.toml"),
        }
    }

    pub(super) fn plan(self, server: &Address, backend: &Address) -> Result<Plan> {
        let (server, backend) = (server.to_string(), backend.to_string());
        let (server, backend) = (try_quote(&server)?, try_quote(&backend)?);
        let mut files = vec![("classes.toml", self.classes().to_owned())];

        let destination = match self {
            Self::Web => format!("--allow site.internal:80={backend}"),
            _ => format!("--to {backend}"),
        };
        let serve = format!("serve --listen {server} {destination} --key keys --classes classes.toml");
        let on_server = vec![format!("pacer doctor {serve}"), format!("pacer {serve} &")];

        let (local_end, usage) = match self {
            Self::Web => (
                "--listen 127.0.0.1:1080 --socks",
                "curl --proxy socks5h://127.0.0.1:1080 http://site.internal/",
            ),
            Self::Api => ("--listen 127.0.0.1:9000", "curl http://127.0.0.1:9000/"),
            Self::Llm => ("--listen 127.0.0.1:9000", "curl --no-buffer http://127.0.0.1:9000/"),
            Self::Video => ("--listen 127.0.0.1:9000", "ffplay http://127.0.0.1:9000/video.m3u8"),
            Self::Ssh => ("--stdio", "ssh -F ssh_config pacer"),
            Self::Upload => {
                ("--listen 127.0.0.1:9000", "curl --upload-file photo.jpg http://127.0.0.1:9000/")
            }
            Self::Database => ("--listen 127.0.0.1:9000", "psql --host 127.0.0.1 --port 9000"),
        };
        let connect = format!("connect {server} {local_end} --key {KEY}");
        let mut on_client = vec![format!("pacer doctor {connect}")];
        if let Self::Ssh = self {
            // ssh expands `%` in a ProxyCommand, and an IPv6 address may have one.
            let config = include_str!("presets/ssh_config").replace("{server}", &server.replace('%', "%%"));
            files.push(("ssh_config", config));
        } else {
            on_client.push(format!("pacer {connect} &"));
        }
        on_client.push(usage.to_owned());
        Ok(Plan { files, on_server, on_client })
    }
}
