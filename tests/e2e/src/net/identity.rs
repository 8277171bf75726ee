//! An unmodified nginx logs a client's name and address, from the PROXY protocol and from a header.

use std::fs;
use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use pacer_rig::curl::{self, CurlExt};
use pacer_rig::netns::Link;
use pacer_rig::nginx::Nginx;
use pacer_rig::process::{CommandExt, Process, wait_for};
use pacer_rig::rig::Rig;

/// Debian 12's nginx is 1.22, and reading a TLV takes 1.23.2.
const RECENT_NGINX_PREFIX: &str = "/opt/pacer-test-nginx";
const BY_PROXY_PROTOCOL: u16 = 8081;
const BY_HEADER: u16 = 8082;

/// The lines of docs/guide/identity.md. With `underscores_in_headers`, nginx would believe a `Pacer_Client` too.
fn configuration() -> String {
    format!(
        "daemon off;
master_process off;
user root;
pid nginx.pid;
events {{}}
http {{
    client_body_temp_path temp;
    fastcgi_temp_path temp;
    proxy_temp_path temp;
    scgi_temp_path temp;
    uwsgi_temp_path temp;
    underscores_in_headers on;
    set_real_ip_from 127.0.0.1;
    log_format tlv '$proxy_protocol_tlv_0xe0 $remote_addr $connection_requests';
    log_format header '$http_pacer_client $remote_addr $connection_requests';
    server {{
        listen 127.0.0.1:{BY_PROXY_PROTOCOL} proxy_protocol;
        real_ip_header proxy_protocol;
        access_log clients.log tlv;
        return 204;
    }}
    server {{
        listen 127.0.0.1:{BY_HEADER};
        real_ip_header X-Forwarded-For;
        access_log clients.log header;
        return 204;
    }}
}}
"
    )
}

pub(super) fn require() -> Result<()> {
    ensure!(
        Path::new(RECENT_NGINX_PREFIX).join("sbin/nginx").is_file(),
        "not installed: nginx 1.23.2 or later. Run: micromamba create -p {RECENT_NGINX_PREFIX} -c conda-forge nginx"
    );
    Ok(())
}

pub(super) fn nginx(rig: &mut Rig) -> Result<()> {
    let prefix = rig.scratch.path("recent-nginx");
    fs::create_dir(&prefix)?;
    fs::write(prefix.join("nginx.conf"), configuration())?;
    let mut command = rig.link.server.enter(&Command::new(Path::new(RECENT_NGINX_PREFIX).join("sbin/nginx")));
    command.args(["-e", "stderr", "-c", "nginx.conf", "-p"]).arg(&prefix);
    let mut nginx = Process::spawn(rig.scratch, "nginx", &mut command)?;
    let origin = |port| SocketAddr::from((Ipv4Addr::LOCALHOST, port));
    nginx.wait_for("nginx", |_| Ok(rig.link.server.open(|| TcpStream::connect(origin(BY_HEADER))).ok()))?;

    let named_key = prefix.join("Zoë \"Z\"\nB.key");
    fs::rename(&rig.key, &named_key)?;
    rig.key = named_key;
    let (certificate, key) = Nginx::make_identity(&prefix)?;
    let log = prefix.join("clients.log");

    for (flag, port) in [("--proxy-protocol", BY_PROXY_PROTOCOL), ("--client-header", BY_HEADER)] {
        for scheme in ["http", "https"] {
            let mut command = rig.server_command(origin(port), &super::steady_class("2ms"))?;
            command.arg(flag);
            if scheme == "https" {
                command.arg("--tls-cert").arg(&certificate).arg("--tls-key").arg(&key);
            }
            let _server = rig.pacer.start(rig.scratch, "serve", &mut command)?;
            let client = rig.connect("default")?;
            fs::write(&log, "")?;
            let mut curl = rig.link.client.enter(&curl::command());
            for forgery in ["Pacer_Client: root", "pacer-client: root", "X-Forwarded-For: 192.0.2.99"] {
                curl.args(["--header", forgery]);
            }
            curl.trust(&certificate).arg(format!("{scheme}://{}/[1-2]", client.address)).read()?;

            let logged = wait_for("two lines in nginx's log", || {
                Ok(Some(fs::read_to_string(&log)?).filter(|text| text.matches('\n').count() == 2))
            })?;
            let expected =
                [1, 2].map(|request| format!("Zo%C3%AB%20%22Z%22%0AB {} {request}\n", Link::CLIENT_V4));
            ensure!(logged == expected.concat(), "with {flag} over {scheme}, nginx logged:\n{logged}");
        }
    }
    Ok(())
}
