# The .deb and the .rpm. `make dist` sets the variables and runs this from the top of the checkout.
name: regkeep
arch: ${PACKAGE_ARCH}
platform: linux
version: ${PACKAGE_VERSION}
version_schema: none
release: 1
section: admin
priority: optional
maintainer: The regkeep project
license: MPL-2.0
description: |-
  Keeps a Consul node's catalog true while ACL tokens rotate
  regkeep runs beside a Consul agent, moves its services and checks to each
  new token, and removes the orphans that dead tokens left in the catalog.

# The state directory is systemd's to create. No package owns it, so none removes it.
contents:
  - src: dist/stage/regkeep
    dst: /usr/bin/regkeep
    file_info: { mode: 0755 }
  - dst: /etc/regkeep
    type: dir
    file_info: { mode: 0755 }
  - src: dist/stage/regkeep.hcl
    dst: /etc/regkeep/regkeep.hcl
    type: config|noreplace
    packager: rpm
    file_info: { mode: 0644 }
  # dpkg stops an upgrade with a question if a conffile differs both on the node and in the package.
  # So the .deb has none, and its script copies this on a first install.
  - src: dist/stage/regkeep.hcl
    dst: /usr/share/regkeep/regkeep.hcl
    packager: deb
    file_info: { mode: 0644 }
  - src: dist/stage/regkeep.service
    dst: /usr/lib/systemd/system/regkeep.service
    file_info: { mode: 0644 }
  - src: dist/stage/regkeep.socket
    dst: /usr/lib/systemd/system/regkeep.socket
    file_info: { mode: 0644 }
  - src: dist/stage/regkeep-consul-start.service
    dst: /usr/lib/systemd/system/regkeep-consul-start.service
    file_info: { mode: 0644 }
  - src: dist/stage/regkeep.8.gz
    dst: /usr/share/man/man8/regkeep.8.gz
    file_info: { mode: 0644 }
  - src: dist/stage/regkeep.bash
    dst: /usr/share/bash-completion/completions/regkeep
    file_info: { mode: 0644 }
  - src: dist/stage/regkeep.fish
    dst: /usr/share/fish/vendor_completions.d/regkeep.fish
    file_info: { mode: 0644 }
  - src: dist/stage/regkeep.zsh
    dst: /usr/share/zsh/vendor-completions/_regkeep
    packager: deb
    file_info: { mode: 0644 }
  - src: dist/stage/regkeep.zsh
    dst: /usr/share/zsh/site-functions/_regkeep
    packager: rpm
    file_info: { mode: 0644 }
  - src: LICENSE
    dst: /usr/share/doc/regkeep/copyright
    packager: deb
    file_info: { mode: 0644 }
  - src: LICENSE
    dst: /usr/share/licenses/regkeep/LICENSE
    type: license
    packager: rpm
    file_info: { mode: 0644 }

scripts:
  postinstall: cmd/regkeep/deploy/package/postinstall.sh
  preremove: cmd/regkeep/deploy/package/preremove.sh
  postremove: cmd/regkeep/deploy/package/postremove.sh

rpm:
  buildhost: localhost # not the builder's name
