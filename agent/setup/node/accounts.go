package node

import (
	"context"
	"fmt"
	"io/fs"
	"path"
	"slices"
	"strconv"
	"strings"

	"regkeep/agent/setup"
)

const groupFile = "/etc/group"

// account is a user of the machine or the image.
type account struct {
	name     string
	uid, gid int
}

func (a account) owning(mode fs.FileMode) access { return access{a.uid, a.gid, mode} }

func (a account) canWrite(dir access) bool {
	return dir.UID == a.uid && dir.Mode&0o200 != 0 || dir.GID == a.gid && dir.Mode&0o020 != 0 || dir.Mode&0o002 != 0
}

// readTable returns the fields of each line of /etc/passwd or /etc/group. The third is the ID.
func (p *planner) readTable(name string) (rows [][]string, err error) {
	found, err := p.readRoots(name)
	if found == nil {
		return nil, err
	}
	for line := range strings.Lines(string(found.Text)) {
		if fields := strings.Split(line, ":"); len(fields) >= 4 {
			rows = append(rows, fields)
		}
	}
	return rows, nil
}

// rowOf finds a user or a group by its name or its ID. It returns nil if there is none.
func rowOf(rows [][]string, name string) []string {
	if i := slices.IndexFunc(rows, func(row []string) bool { return row[0] == name || row[2] == name }); i >= 0 {
		return rows[i]
	}
	return nil
}

func (p *planner) findUser(name string) (account, error) {
	if name == "root" {
		return account{name, rootsOwn(0).UID, rootsOwn(0).GID}, nil
	}
	rows, err := p.readTable("/etc/passwd")
	if err != nil {
		return account{}, err
	}
	if row := rowOf(rows, name); row != nil {
		uid, uidErr := strconv.Atoi(row[2])
		gid, gidErr := strconv.Atoi(row[3])
		if uidErr == nil && gidErr == nil {
			return account{row[0], uid, gid}, nil
		}
	}
	return account{}, fmt.Errorf("%s has no user %q; install Consul and Nomad first, or add that user",
		path.Join(p.Root, "/etc/passwd"), name)
}

// planGroups adds the groups of the sinks. The way back leaves them, since files and users may have them by then.
func (p *planner) planGroups(context.Context) error {
	for _, t := range p.settings.Tokens() {
		name := t.TokenSinkGroup
		rows, err := p.readTable(groupFile)
		_, notNumber := strconv.Atoi(name)
		switch {
		case err != nil:
			return err
		case name == "" || notNumber == nil || rowOf(rows, name) != nil || p.wanted[kindGroup+name]:
		case !p.isImage():
			p.wanted[kindGroup+name] = true
			p.add(setup.Create, kindGroup, name, "", p.expect(serviceUnit),
				func(ctx context.Context) error { return p.Machine.AddGroup(ctx, name) })
		default:
			if err := p.planGroupInImage(name, rows); err != nil {
				return err
			}
		}
	}
	return nil
}

// planGroupInImage takes the highest free ID of a system group, as groupadd does.
func (p *planner) planGroupInImage(name string, rows [][]string) error {
	have, err := p.read(groupFile)
	if err != nil {
		return err
	}
	for id := 999; have != nil && id > 100; id-- {
		if rowOf(rows, strconv.Itoa(id)) == nil {
			text := fmt.Sprintf("%s\n%s:x:%d:\n", strings.TrimSuffix(string(have.Text), "\n"), name, id)
			p.add(setup.Create, kindGroup, name, "",
				p.swap(groupFile, have, &file{Text: []byte(text), access: have.access}))
			return nil
		}
	}
	return fmt.Errorf("the image has no %s with a free ID; add the group %q to it", groupFile, name)
}
