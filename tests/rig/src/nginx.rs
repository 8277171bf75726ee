//! An unmodified nginx that serves pages over HTTP and HTTPS, and curl to fetch them.

use std::fs;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4, TcpListener, TcpStream};
use std::path::{Path, PathBuf};

use anyhow::Result;
use pacer_build::tools::{NGINX, OPENSSL};

use crate::curl::{self, CurlExt};
use crate::http::{self, Page};
use crate::netns::Namespace;
use crate::process::{CommandExt, Process};
use crate::scratch::Scratch;
use crate::tcp::{ANY_PORT, Server};

/// The scheme of a URL.
#[derive(Clone, Copy)]
pub enum Scheme {
    /// Plain text.
    Http,
    /// TLS, with a self-signed certificate.
    Https,
}

impl Scheme {
    /// Where nginx listens, inside its namespace.
    pub fn address(self) -> SocketAddr {
        let port = match self {
            Self::Http => 80,
            Self::Https => 443,
        };
        SocketAddrV4::new(Ipv4Addr::LOCALHOST, port).into()
    }
}

/// A running nginx, and the application behind it.
pub struct Nginx<'a> {
    scratch: &'a Scratch,
    certificate: PathBuf,
    _process: Process,
    _application: Server,
}

impl<'a> Nginx<'a> {
    /// Pages that take no work are files. The others come from an application behind nginx.
    pub fn start(scratch: &'a Scratch, host: &Namespace, pages: &[Page]) -> Result<Self> {
        Self::start_with(scratch, host, pages, "")
    }

    /// Like [`Self::start`], with more directives in the `server` block.
    pub fn start_with(scratch: &'a Scratch, host: &Namespace, pages: &[Page], more: &str) -> Result<Self> {
        let application = http::serve(host.open(|| TcpListener::bind(ANY_PORT))?, pages)?;
        let prefix = scratch.path("nginx");
        fs::create_dir_all(prefix.join("html"))?;
        for page in pages.iter().filter(|page| page.work.is_zero()) {
            fs::write(prefix.join("html").join(page.path.trim_start_matches('/')), page.body())?;
        }
        let (certificate, _) = Self::make_identity(&prefix)?;
        fs::write(prefix.join("nginx.conf"), configuration(application.address, more))?;

        let mut command = host.enter(&NGINX.command());
        command.args(["-e", "stderr", "-c", "nginx.conf", "-p"]).arg(&prefix);
        let mut process = Process::spawn(scratch, "nginx", &mut command)?;
        process.wait_for("nginx", |_| Ok(host.open(|| TcpStream::connect(Scheme::Http.address())).ok()))?;
        Ok(Self { scratch, certificate, _process: process, _application: application })
    }

    /// Writes a self-signed certificate and its key into `dir`, and returns their files.
    pub fn make_identity(dir: &Path) -> Result<(PathBuf, PathBuf)> {
        (OPENSSL.command().current_dir(dir))
            .args(["req", "-x509", "-nodes", "-days", "2", "-subj", "/CN=site"])
            // Browsers take no Ed25519 certificate.
            .args(["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"])
            .args([
                "-addext",
                "subjectAltName=IP:127.0.0.1,IP:::1,DNS:*.example.test",
                "-keyout",
                "site.key",
                "-out",
                "site.crt",
            ])
            .read()?;
        Ok((dir.join("site.crt"), dir.join("site.key")))
    }

    /// The files of the site's certificate and of its key.
    pub fn identity(&self) -> (PathBuf, PathBuf) {
        (self.certificate.clone(), self.certificate.with_extension("key"))
    }

    /// The SHA-256 of the site's public key, in Base64, by which a browser can be told to trust it.
    pub fn key_digest(&self) -> Result<String> {
        let (key, digest) = (self.scratch.path("site.der"), self.scratch.path("site.sha256"));
        OPENSSL
            .command()
            .args(["pkey", "-pubout", "-outform", "der", "-in"])
            .arg(self.identity().1)
            .arg("-out")
            .arg(&key)
            .read()?;
        OPENSSL.command().args(["sha256", "-binary", "-out"]).args([&digest, &key]).read()?;
        Ok(OPENSSL.command().args(["base64", "-in"]).arg(digest).read()?.trim().into())
    }

    /// Fetches `page` from `address` with curl, which verifies the certificate, and checks its bytes.
    pub fn curl(&self, host: &Namespace, scheme: Scheme, address: SocketAddr, page: &Page) -> Result<()> {
        let url = match scheme {
            Scheme::Http => format!("http://{address}{}", page.path),
            Scheme::Https => format!("https://{address}{}", page.path),
        };
        let body = self.scratch.write("body", [])?;
        host.enter(&curl::command()).trust(&self.certificate).download(&url, &body).read()?;
        page.check(&fs::read(body)?)
    }
}

fn configuration(application: SocketAddr, more: &str) -> String {
    let (http, https) = (Scheme::Http.address(), Scheme::Https.address());
    format!(
        "daemon off;
user root;
pid nginx.pid;
events {{}}
http {{
    access_log off;
    client_body_temp_path temp;
    fastcgi_temp_path temp;
    proxy_temp_path temp;
    scgi_temp_path temp;
    uwsgi_temp_path temp;
    server {{
        listen {http};
        listen {https} ssl;
        ssl_protocols TLSv1.2 TLSv1.3;
        ssl_certificate site.crt;
        ssl_certificate_key site.key;
        {more}
        location / {{ try_files $uri @application; }}
        location @application {{ proxy_pass http://{application}; }}
    }}
}}
"
    )
}
